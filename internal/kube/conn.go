// Package kube is a lean API client. A generated typed client imports every API
// group through the global scheme, which would nearly double the binary.
package kube

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/certrotor/certrotor/internal/connpool"
	"github.com/certrotor/certrotor/internal/retry"
)

// A Conn is one pool of connections to an API server, shared by its Resources.
// Callers time their own calls, so there is no client-side rate limit and no hidden retry.
type Conn struct {
	origin      *url.URL
	client      *http.Client
	credentials *credentials
}

// Open prepares a Conn and sends nothing. It calls load again before a request, at most
// once a second while requests succeed, so that a replaced token or kubeconfig takes effect.
// The connections stay while the server and the TLS settings do. A request fails if load does.
func Open(load func() (*rest.Config, error)) (_ *Conn, err error) {
	c := &credentials{load: load}
	if c.pool, err = connpool.New(c.target, nil); err != nil {
		return nil, err
	}
	return &Conn{origin: c.pool.Origin, client: &http.Client{Transport: c}, credentials: c}, nil
}

// Connect is [Open] for a config that does not change.
func Connect(config *rest.Config) (*Conn, error) {
	config = rest.CopyConfig(config)
	return Open(func() (*rest.Config, error) { return config, nil })
}

// Check returns the error that the credentials would give a request now.
func (c *Conn) Check() error {
	_, err := c.credentials.target()
	return err
}

// CAs returns the PEM that verifies the API server now. It is empty for the system's roots.
func (c *Conn) CAs() []byte {
	target, _ := c.credentials.target()
	return cmp.Or(target.Config, new(rest.Config)).CAData
}

// RESTConfig returns a new config whose requests go through c.
func (c *Conn) RESTConfig() *rest.Config {
	return &rest.Config{Host: c.origin.String(), Transport: c.client.Transport}
}

func (c *Conn) through(next http.RoundTripper) *Conn {
	return &Conn{origin: c.origin, client: &http.Client{Transport: next}, credentials: c.credentials}
}

// As returns a Conn whose requests impersonate a user.
func (c *Conn) As(user string, groups ...string) *Conn {
	return c.through(transport.NewImpersonatingRoundTripper(transport.ImpersonationConfig{UserName: user, Groups: groups}, c.client.Transport))
}

// patience is the longest that one request of a Patient Conn is tried.
const patience = 2 * time.Minute

// Patient returns a Conn for a command, which has no loop of its own. It repeats a request that
// a busy server turns away, until its deadline or for two minutes. It tells log of the first such wait.
func (c *Conn) Patient(log func(error)) *Conn {
	var once sync.Once
	loop := retry.Loop{If: retry.IsBusy, Log: func(err error) { once.Do(func() { log(err) }) }}
	return c.through(connpool.RoundTripFunc(func(request *http.Request) (response *http.Response, err error) {
		waiting, cancel := context.WithTimeout(request.Context(), patience)
		defer cancel()
		err = loop.Do(waiting, func() (err error) {
			again := request.Clone(request.Context())
			if request.GetBody != nil {
				if again.Body, err = request.GetBody(); err != nil {
					return err
				}
			}
			response, err = c.client.Transport.RoundTrip(again) //nolint:bodyclose // The caller closes it.
			return err
		})
		return response, err
	}))
}

// Ping reports whether the API server answers. A refusal is an answer.
func (c *Conn) Ping(ctx context.Context) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.origin.JoinPath("version").String(), nil)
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

// Get asks for a path, which must give 200.
func (c *Conn) Get(ctx context.Context, path string) error {
	client, _ := rest.NewRESTClient(c.origin, "", rest.ClientContentConfig{Negotiator: runtime.NewClientNegotiator(Nodes().Codecs(), corev1.SchemeGroupVersion)}, nil, c.client)
	return client.Get().MaxRetries(0).AbsPath(path).Do(ctx).Error()
}

// Served returns the chain that the API server shows. It is empty for plain HTTP.
func (c *Conn) Served(ctx context.Context) (chain []*x509.Certificate, err error) {
	err = c.through(connpool.RoundTripFunc(func(request *http.Request) (*http.Response, error) {
		response, err := c.client.Transport.RoundTrip(request)
		if err == nil && response.TLS != nil {
			chain = response.TLS.PeerCertificates
		}
		return response, err
	})).Ping(ctx)
	return chain, err
}

// PingAnew is Ping on a connection of its own, which meets the server's present certificate.
func (c *Conn) PingAnew(ctx context.Context) error {
	fresh, err := Open(c.credentials.load)
	if err != nil {
		return err
	}
	defer fresh.CloseIdle()
	return fresh.Ping(ctx)
}

// CloseIdle closes the connections that no request is using.
func (c *Conn) CloseIdle() { c.credentials.pool.CloseIdleConnections() }

// rereadAfter keeps a burst of requests from parsing the kubeconfig for each.
const rereadAfter = time.Second

// credentials send each request as their latest reading says.
type credentials struct {
	load func() (*rest.Config, error)
	pool *connpool.Transport

	mu     sync.Mutex
	config *rest.Config
	// readAt is zero after a failure, which new credentials may cure.
	readAt time.Time
}

func (c *credentials) target() (connpool.Target, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.readAt) >= rereadAfter {
		config, err := c.load()
		if err == nil {
			config = rest.CopyConfig(config)
			err = rest.LoadTLSFiles(config)
		}
		if err != nil {
			return connpool.Target{}, err
		}
		config.CAFile, config.CertFile, config.KeyFile = "", "", "" // Their contents decide whether the connections stay.
		config.UserAgent = cmp.Or(config.UserAgent, "certrotor")
		c.config, c.readAt = config, time.Now()
	}
	return connpool.Target{Config: c.config}, nil
}

func (c *credentials) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := c.pool.RoundTrip(request)
	if err != nil || response.StatusCode == http.StatusUnauthorized || response.StatusCode == http.StatusForbidden {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.readAt = time.Time{}
		return response, err
	}
	if err := busyError(response); err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return response, nil
}

func (c *credentials) CloseIdleConnections() { c.pool.CloseIdleConnections() }

// busyError turns a 429 or a 503 into an error that carries its Retry-After header,
// which client-go drops when the body is a Status without details.
func busyError(response *http.Response) error {
	message := "the API server has too many requests (429)"
	switch response.StatusCode {
	case http.StatusTooManyRequests:
	case http.StatusServiceUnavailable:
		message = "the API server is unavailable (503)"
	default:
		return nil
	}
	header := response.Header.Get("Retry-After")
	seconds, _ := strconv.ParseInt(header, 10, 32)
	if date, err := http.ParseTime(header); err == nil {
		seconds = int64(min(time.Until(date), time.Hour)/time.Second) + 1
	}
	err := apierrors.NewTooManyRequests(message, int(max(seconds, 0)))
	if response.StatusCode == http.StatusServiceUnavailable {
		err.ErrStatus.Code, err.ErrStatus.Reason = http.StatusServiceUnavailable, metav1.StatusReasonServiceUnavailable
	}
	return err
}
