package egress

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"time"
)

// clockSlack allows for a sandbox whose clock is not the worker's.
const clockSlack = 7 * 24 * time.Hour

// Authority signs the certificates that the proxy shows to a sandbox for the hosts of its secrets.
type Authority struct {
	certificate *x509.Certificate
	key         crypto.Signer
}

// GenerateAuthority gives a new certificate and its private key, both in DER.
func GenerateAuthority() (certificate, key []byte, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "Sandpit proxy CA " + rand.Text()[:8]},
		NotBefore: time.Now().Add(-clockSlack), NotAfter: time.Now().AddDate(100, 0, 0),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}
	if certificate, err = x509.CreateCertificate(rand.Reader, template, template, private.Public(), private); err != nil {
		return nil, nil, err
	}
	key, err = x509.MarshalECPrivateKey(private)
	return certificate, key, err
}

// ParseAuthority reads what GenerateAuthority gave.
func ParseAuthority(certificate, key []byte) (*Authority, error) {
	parsed, err := x509.ParseCertificate(certificate)
	if err != nil {
		return nil, err
	}
	private, err := x509.ParseECPrivateKey(key)
	return &Authority{certificate: parsed, key: private}, err
}

// issue makes a certificate for one connection. That costs less than the handshake, so none is kept.
func (a *Authority) issue(host string) (*tls.Certificate, error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Sandpit proxy"}},
		NotBefore: time.Now().Add(-clockSlack), NotAfter: time.Now().Add(clockSlack),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if address := net.ParseIP(host); address != nil {
		template.IPAddresses = []net.IP{address}
	} else {
		template.DNSNames = []string{host}
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, a.certificate, private.Public(), a.key)
	return &tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: private}, err
}
