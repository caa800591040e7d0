package egress

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

const (
	httpPort  = 80
	httpsPort = 443
	// maxHostBytes bounds a host as it is written; in its ASCII form it may have 253.
	maxHostBytes = 1024
)

var (
	// Real hosts have underscores and doubled hyphens, which the stock lookup profile refuses.
	hostProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))
	hostLabel   = regexp.MustCompile(`^[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?$`)
	// Some resolvers read a name that ends in a number as an address: 0x7f.1, 2130706433.
	numericLabel = regexp.MustCompile(`^([0-9]+|0x[0-9a-f]*)$`)

	errNotAHost = errors.New("it is not a host name or an IP address")
)

// target is where a request wants to go. The host is normalised.
type target struct {
	host string
	port int
}

func (t target) String() string { return net.JoinHostPort(t.host, strconv.Itoa(t.port)) }

// parseTarget reads host or host:port. A defaultPort of 0 stays 0 if the text names no port.
func parseTarget(text string, defaultPort int) (target, error) {
	host, port := text, defaultPort
	if inner, ok := strings.CutPrefix(text, "["); ok && strings.HasSuffix(inner, "]") {
		host = strings.TrimSuffix(inner, "]")
	} else if name, digits, err := net.SplitHostPort(text); err == nil {
		number, err := strconv.ParseUint(digits, 10, 16)
		if err != nil || number == 0 {
			return target{}, errors.New("its port is not a number from 1 to 65535")
		}
		host, port = name, int(number)
	}
	if strings.HasPrefix(text, "[") && !strings.Contains(host, ":") {
		return target{}, errors.New("only an IPv6 address goes in brackets")
	}
	host, err := normalizeHost(host)
	return target{host: host, port: port}, err
}

// normalizeHost gives the one spelling by which a name or an address is matched, recorded and resolved.
func normalizeHost(host string) (string, error) {
	if len(host) > maxHostBytes {
		return "", errors.New("it is longer than a host name can be")
	}
	if !strings.Contains(host, ":") {
		ascii, err := hostProfile.ToASCII(host)
		if err != nil || !utf8.ValidString(host) {
			return "", errNotAHost
		}
		host = strings.TrimSuffix(ascii, ".")
	}
	if address, err := netip.ParseAddr(host); err == nil {
		if address.Zone() != "" {
			return "", errors.New("an address cannot have a zone")
		}
		return address.Unmap().String(), nil
	}
	return host, checkName(host)
}

func checkName(name string) error {
	const maxName = 253
	if len(name) > maxName {
		return fmt.Errorf("it is longer than %d characters", maxName)
	}
	labels := strings.Split(name, ".")
	for _, label := range labels {
		if !hostLabel.MatchString(label) {
			return errNotAHost
		}
	}
	if numericLabel.MatchString(labels[len(labels)-1]) {
		return errors.New("an IPv4 address is written as four decimal numbers, such as 192.0.2.1")
	}
	return nil
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}
