// Package kube is a lean API client. A generated typed client imports every API
// group through the global scheme, which would nearly double the binary.
package kube

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
)

// A Conn is one pool of connections to an API server, shared by its Resources.
type Conn struct {
	config *rest.Config
	client *http.Client
}

// Connect prepares a Conn and sends nothing. Callers pace themselves, so there
// is no client-side rate limit and no hidden retry.
func Connect(config *rest.Config) (*Conn, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.RateLimiter, config.Timeout = -1, nil, 0
	config.UserAgent = cmp.Or(config.UserAgent, "certrotor")
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return throttling{next} })
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	return &Conn{config: config, client: client}, nil
}

// As returns a Conn whose requests impersonate a user.
func (c *Conn) As(user rest.ImpersonationConfig) (*Conn, error) {
	config := rest.CopyConfig(c.config)
	config.Impersonate = user
	return Connect(config)
}

// throttling turns a 429 into an error that carries its Retry-After header,
// which client-go drops when the body is a Status without details.
type throttling struct{ next http.RoundTripper }

func (t throttling) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.next.RoundTrip(request)
	if err != nil || response.StatusCode != http.StatusTooManyRequests {
		return response, err
	}
	_ = response.Body.Close()
	seconds, _ := strconv.Atoi(response.Header.Get("Retry-After"))
	return nil, apierrors.NewTooManyRequests("the API server has too many requests (429)", seconds)
}

// WrappedRoundTripper lets client-go reach the transport to close idle connections.
func (t throttling) WrappedRoundTripper() http.RoundTripper { return t.next }

// Ping reports whether the API server answers. A refusal is an answer.
func (c *Conn) Ping(ctx context.Context) error {
	server, _, err := rest.DefaultServerUrlFor(c.config)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.JoinPath("version").String(), nil)
	if err != nil {
		return err
	}
	response, err := c.client.Do(request)
	if apierrors.IsTooManyRequests(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode >= http.StatusInternalServerError {
		return fmt.Errorf("status %d", response.StatusCode)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

// PingAnew is Ping on a connection of its own, which meets the server's present certificate.
func (c *Conn) PingAnew(ctx context.Context) error {
	config := rest.CopyConfig(c.config)
	config.NextProtos = []string{"http/1.1"} // This keeps it out of the pool that client-go shares.
	fresh, err := Connect(config)
	if err != nil {
		return err
	}
	defer fresh.CloseIdle()
	return fresh.Ping(ctx)
}

// CloseIdle closes the connections that no request is using.
func (c *Conn) CloseIdle() { utilnet.CloseIdleConnectionsFor(c.client.Transport) }
