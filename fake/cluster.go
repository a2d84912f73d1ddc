// Package fake is a Kubernetes CertificateSigningRequest API, its signer and
// its Nodes, in memory. The certificates are real X.509.
//
// It opens no socket and starts no goroutine unless it is asked to serve HTTP,
// so it works under [testing/synctest], where a year of rotations takes
// milliseconds:
//
//	synctest.Test(t, func(t *testing.T) {
//		cluster := fake.New(fake.Config{Decide: fake.ApproveAll, Lifetime: 30 * 24 * time.Hour})
//		m, _ := manager.New(manager.Config{Spec: spec, Template: template, Client: cluster.CSRs(), PollInterval: 24 * time.Hour})
//		go m.Run(t.Context())
//		time.Sleep(365 * 24 * time.Hour)
//		t.Log(m.Status(), len(cluster.Requests()))
//	})
//
// A contract test holds it to the behaviour of a real API server. Unlike a real
// cluster it signs for any signer name, takes unknown usages, never cleans up
// old requests, ignores label selectors, and answers a list in one page.
package fake

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/clock"

	"github.com/certrotor/certrotor/internal/wallclock"
)

// Config is how a Cluster behaves. With the zero Config, each request waits
// for [Cluster.Approve] or [Cluster.Deny], and is then signed for a year.
//
// The functions may be called from several goroutines, and must not call the Cluster.
type Config struct {
	// Decide is the approver, such as [ApproveAll]. It sees each new request.
	Decide func(*certv1.CertificateSigningRequest) Verdict
	// Delay is the time that Decide takes.
	Delay time.Duration

	// Lifetime is the longest time from signing to expiry. A request can ask for less.
	Lifetime time.Duration
	// Backdate moves NotBefore into the past. The built-in signers use five minutes,
	// and for a long lifetime they move NotAfter with it, which the fake does not.
	Backdate time.Duration
	// Intermediate signs with an intermediate CA, which follows the leaf in the answer.
	Intermediate bool
	// Edit changes a certificate before it is signed, as a faulty signer would.
	Edit func(*x509.Certificate)
	// SignerDown leaves approved requests unsigned until a later Config has it false.
	SignerDown bool

	// Fault sees each API call first. Its error fails the call; see also
	// [ErrLostReply] and [ErrSilence].
	Fault func(Call) error
	// Clock dates certificates and objects. Nil is the system's clock.
	Clock clock.PassiveClock
}

// A Cluster is safe for concurrent use.
type Cluster struct {
	mu       sync.Mutex
	config   Config
	id       string
	cas      atomic.Pointer[authorities]
	requests *table[*certv1.CertificateSigningRequest]
	nodes    *table[*corev1.Node]
}

// New returns a Cluster with a new CA, no Node and no request.
func New(config Config) *Cluster {
	c := &Cluster{config: config, id: rand.Text()}
	first := newAuthority()
	c.cas.Store(&authorities{first, []*authority{first}})
	c.requests = newTable(&c.mu, requestResource(), requestFields, func() *certv1.CertificateSigningRequest {
		return new(certv1.CertificateSigningRequest)
	})
	c.nodes = newTable(&c.mu, nodeResource(), nodeFields, func() *corev1.Node { return new(corev1.Node) })
	return c
}

// Configure replaces the Config. Requests that are waiting for a verdict go on waiting.
func (c *Cluster) Configure(config Config) {
	c.mu.Lock()
	defer c.mu.Unlock()
	signerBack := c.config.SignerDown && !config.SignerDown
	c.config = config
	if signerBack {
		for _, request := range c.requests.all() {
			c.sign(request)
		}
	}
}

// ID returns the UID of the namespace kube-system, by which a host's proof names the Cluster.
func (c *Cluster) ID() string { return c.id }

// CloseWatches ends every open watch, as a real server does whenever it likes.
func (c *Cluster) CloseWatches() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.requests.closeWatches()
	c.nodes.closeWatches()
}

// ExpireWatches ends every open watch and forgets the past, so that a watch
// from an earlier resourceVersion gets 410 Gone.
func (c *Cluster) ExpireWatches() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.requests.expireWatches()
	c.nodes.expireWatches()
}

// now needs the lock.
func (c *Cluster) now() time.Time { return wallclock.Clock{Source: c.config.Clock}.Now() }

// A Call is one API request, as [Config.Fault] sees it.
type Call struct {
	User string
	// Verb is create, get, list, watch, update, patch or delete.
	Verb string
	// Resource is certificatesigningrequests or nodes.
	Resource string
}

var (
	// ErrLostReply, from [Config.Fault], carries the call out and then fails it.
	ErrLostReply = errors.New("the connection broke before the reply")
	// ErrSilence, from [Config.Fault], makes the call hang until its context ends.
	ErrSilence = errors.New("the connection is silent")
)

// serve runs one call under the Cluster's lock, after its scripted fault.
func serve[R any](ctx context.Context, c *Cluster, call Call, handle func() (R, error)) (result R, err error) {
	c.mu.Lock()
	fault := c.config.Fault
	c.mu.Unlock()
	if err = ctx.Err(); err == nil && fault != nil {
		err = fault(call)
	}
	if errors.Is(err, ErrSilence) {
		<-ctx.Done()
		return result, ctx.Err()
	}
	if err != nil && !errors.Is(err, ErrLostReply) {
		return result, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		_, _ = handle()
		return result, err
	}
	return handle()
}
