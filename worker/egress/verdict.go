package egress

import (
	"fmt"
	"net/http"
)

// The values of jobs.Egress.Reason.
const (
	ReasonAllowed = "allowed"

	ReasonNotInJobList      = "not_in_job_list"
	ReasonNotInOperatorList = "not_in_operator_list"
	ReasonAddressDenied     = "address_denied"
	ReasonNameMismatch      = "server_name_mismatch"
	ReasonBadRequest        = "bad_request"
	ReasonConnectionLimit   = "connection_limit"
	ReasonByteLimit         = "byte_limit"

	ReasonResolveFailed = "resolve_failed"
	ReasonConnectFailed = "connect_failed"
	ReasonIdleTimeout   = "idle_timeout"
)

// verdict is why an attempt did not run to its natural end.
type verdict struct {
	reason string
	// allowed is set when the policy let the attempt through, and something else ended it.
	allowed bool
	status  int
	// message goes to the sandbox, so it holds no resolved address and nothing about the upstream proxy.
	message string
}

func denied(reason, format string, args ...any) *verdict {
	return &verdict{reason: reason, status: http.StatusForbidden, message: fmt.Sprintf(format, args...)}
}

func failed(reason, format string, args ...any) *verdict {
	return &verdict{reason: reason, allowed: true, status: http.StatusBadGateway, message: fmt.Sprintf(format, args...)}
}

func malformed(message string) *verdict {
	return &verdict{reason: ReasonBadRequest, status: http.StatusBadRequest, message: message}
}

// response repeats the message in the status line: of a refused CONNECT, most clients show nothing else.
func (v *verdict) response() string {
	body := "sandpit: " + v.message + "\n"
	return fmt.Sprintf("HTTP/1.1 %d %s: %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"+
		"X-Sandpit-Reason: %s\r\nConnection: close\r\n\r\n%s",
		v.status, http.StatusText(v.status), v.message, len(body), v.reason, body)
}
