// Package httpserver serves probes and metrics within limits, so that no client
// can use up the process's memory or file descriptors.
package httpserver

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	maxHeaderBytes = 16 << 10
	// transferTimeout limits the handshake, the whole request, and the answer.
	transferTimeout = 10 * time.Second
	idleTimeout     = time.Minute
	shutdownGrace   = 2 * time.Second
)

// Serve answers HTTP/1 on listener until ctx ends, and then lets open requests finish.
func Serve(ctx context.Context, log *slog.Logger, listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler: handler, ConnState: open.track, MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout: transferTimeout, WriteTimeout: transferTimeout, IdleTimeout: idleTimeout,
		// Anyone who can reach the port can cause a failed handshake.
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
	defer cancel()
	if err := server.Shutdown(grace); err != nil {
		_ = server.Close()
	}
	if err := <-failed; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// OK answers a probe.
func OK(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") }

const (
	maxConnections = 256
	// minAge is how long a connection is safe from being closed for a newer one.
	minAge = 250 * time.Millisecond
)

// open is shared by all ports, as the process's file descriptors are.
var open connections

// connections makes room for a new connection by closing an old one. A plain
// cap would let one client hold every place, and so fail the liveness probe.
type connections struct {
	mu sync.Mutex
	// all has the oldest first.
	all []connection
}

type connection struct {
	conn     net.Conn
	host     string
	accepted time.Time
}

// track is an [http.Server.ConnState]. It holds up the accept loop while there is no room.
func (c *connections) track(conn net.Conn, state http.ConnState) {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn() // Closing TLS itself would wait for the peer.
	}
	switch state {
	case http.StateNew:
		for !c.admit(conn) {
			time.Sleep(5 * time.Millisecond)
		}
	case http.StateClosed, http.StateHijacked:
		c.mu.Lock()
		defer c.mu.Unlock()
		c.all = slices.DeleteFunc(c.all, func(each connection) bool { return each.conn == conn })
	}
}

func (c *connections) admit(conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.all) == maxConnections {
		i := c.oldestOfBusiestHost()
		if time.Since(c.all[i].accepted) < minAge {
			return false
		}
		_ = c.all[i].conn.Close()
		c.all = slices.Delete(c.all, i, i+1)
	}
	host, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	c.all = append(c.all, connection{conn, host, time.Now()})
	return true
}

func (c *connections) oldestOfBusiestHost() int {
	counts, most := map[string]int{}, 0
	for _, each := range c.all {
		counts[each.host]++
		most = max(most, counts[each.host])
	}
	return slices.IndexFunc(c.all, func(each connection) bool { return counts[each.host] == most })
}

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
