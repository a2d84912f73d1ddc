package httpserver

import (
	"crypto/tls"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"
)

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
		for {
			admitted := c.admit(conn)
			if admitted {
				return
			}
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
