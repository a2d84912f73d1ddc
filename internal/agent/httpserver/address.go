package httpserver

import (
	"net"
	"net/netip"
)

// An Address is a host and a port to listen on.
type Address struct {
	host string
	port int
}

// ParseAddress takes what [net.Listen] does, and looks no host up.
func ParseAddress(text string) (a Address, err error) {
	host, port, err := net.SplitHostPort(text)
	if err == nil {
		a.host = host
		a.port, err = net.LookupPort("tcp", port)
	}
	return a, err
}

// Overlaps reports whether only one of two addresses can be listened on.
func (a Address) Overlaps(b Address) bool {
	return a.port == b.port && a.port != 0 && (a.ip() == b.ip() || a.ip() == "" || b.ip() == "")
}

// ip is empty for every address of the host.
func (a Address) ip() string {
	switch ip, err := netip.ParseAddr(a.host); {
	case a.host == "localhost":
		return "127.0.0.1"
	case err != nil:
		return a.host
	case ip.IsUnspecified():
		return ""
	default:
		return ip.Unmap().String()
	}
}

// CheckHost reports why this machine cannot listen on the host. It leaves the port to whoever has it.
func (a Address) CheckHost() error {
	listener, err := net.Listen("tcp", net.JoinHostPort(a.host, "0"))
	if err != nil {
		return err
	}
	return listener.Close()
}
