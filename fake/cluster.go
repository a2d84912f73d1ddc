// Package fake is a Kubernetes CertificateSigningRequest API, its signer,
// Nodes and ConfigMaps, in memory. The certificates are real X.509.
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
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/clock"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/pemfile"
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
	// configMaps are by namespace.
	configMaps map[string]*table[*corev1.ConfigMap]
}

// New returns a Cluster with a new CA, no Node and no request.
func New(config Config) *Cluster {
	c := &Cluster{config: config, id: rand.Text(), configMaps: map[string]*table[*corev1.ConfigMap]{}}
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
	for _, t := range c.configMaps {
		t.closeWatches()
	}
}

// ExpireWatches ends every open watch and forgets the past, so that a watch
// from an earlier resourceVersion gets 410 Gone.
func (c *Cluster) ExpireWatches() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.requests.expireWatches()
	c.nodes.expireWatches()
	for _, t := range c.configMaps {
		t.expireWatches()
	}
}

// now needs the lock.
func (c *Cluster) now() time.Time { return wallclock.Clock{Source: c.config.Clock}.Now() }

// A Call is one API request, as [Config.Fault] sees it.
type Call struct {
	User string
	// Verb is create, get, list, watch, update, patch or delete.
	Verb string
	// Resource is certificatesigningrequests, nodes or configmaps.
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

// authorities are the CA that signs, and those whose clients are accepted, oldest first.
type authorities struct {
	signing  *authority
	accepted []*authority
}

type authority struct {
	root, intermediate, apiServer *tls.Certificate
}

func newAuthority() *authority {
	template := func(name string) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	}
	root := newPair(template("fake-ca"), nil)
	return &authority{root, newPair(template("fake-intermediate"), root), newPair(&x509.Certificate{
		DNSNames: []string{"localhost", pipeHost}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, root)}
}

// Roots returns a pool with the CAs that the Cluster accepts.
func (c *Cluster) Roots() *x509.CertPool {
	pool := x509.NewCertPool()
	for _, ca := range c.cas.Load().accepted {
		pool.AddCert(ca.root.Leaf)
	}
	return pool
}

// CABundle returns the CAs that the Cluster accepts, as PEM.
func (c *Cluster) CABundle() (bundle []byte) {
	for _, ca := range c.cas.Load().accepted {
		bundle = append(bundle, pemfile.EncodeCertificates(ca.root.Leaf.Raw)...)
	}
	return bundle
}

// AddCA starts a rollover. It accepts a new CA with the old one's name, and returns it as PEM.
func (c *Cluster) AddCA() []byte {
	added := newAuthority()
	c.changeCAs(func(cas *authorities) { cas.accepted = append(slices.Clone(cas.accepted), added) })
	return pemfile.EncodeCertificates(added.root.Leaf.Raw)
}

// SwitchCA moves the signer and each Server's own certificate to the CA that was added last.
func (c *Cluster) SwitchCA() {
	c.changeCAs(func(cas *authorities) { cas.signing = cas.accepted[len(cas.accepted)-1] })
}

// RetireCAs stops accepting all CAs but the signer's.
func (c *Cluster) RetireCAs() {
	c.changeCAs(func(cas *authorities) { cas.accepted = []*authority{cas.signing} })
}

func (c *Cluster) changeCAs(change func(*authorities)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cas := *c.cas.Load()
	change(&cas)
	c.cas.Store(&cas)
}

// newPair makes one of the Cluster's own certificates, valid at any time that a
// test may set. A nil issuer means self-signed.
func newPair(template *x509.Certificate, issuer *tls.Certificate) *tls.Certificate {
	template.NotBefore, template.NotAfter = time.Unix(0, 0), time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC)
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey))
	return pemfile.NewPair([]*x509.Certificate{must(x509.ParseCertificate(der))}, key)
}

// must is for steps whose input is fixed in this package.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// sign answers request if it is approved and has no answer yet. It needs the lock.
func (c *Cluster) sign(request *certv1.CertificateSigningRequest) {
	if c.config.SignerDown || len(request.Status.Certificate) > 0 ||
		csrobject.Condition(request, certv1.CertificateApproved) == nil || csrobject.Condition(request, certv1.CertificateFailed) != nil {
		return
	}
	chain, err := c.issue(request.Spec)
	if err != nil {
		_ = c.addCondition(request, certv1.CertificateFailed, "SignerValidationFailure", err.Error())
		return
	}
	request.Status.Certificate = pemfile.EncodeCertificates(chain...)
	c.requests.put(request)
}

func (c *Cluster) issue(spec certv1.CertificateSigningRequestSpec) (chain [][]byte, err error) {
	request, err := csrobject.Parse(spec.Request)
	if err == nil {
		err = validateForSigner(spec, request)
	}
	if err != nil {
		return nil, err
	}
	lifetime := cmp.Or(c.config.Lifetime, 365*24*time.Hour)
	if spec.ExpirationSeconds != nil {
		lifetime = min(lifetime, time.Duration(*spec.ExpirationSeconds)*time.Second)
	}
	leaf := &x509.Certificate{
		Subject: request.Subject, PublicKey: request.PublicKey, BasicConstraintsValid: true,
		DNSNames: request.DNSNames, IPAddresses: request.IPAddresses, URIs: request.URIs, EmailAddresses: request.EmailAddresses,
		NotBefore: c.now().Add(-c.config.Backdate), NotAfter: c.now().Add(lifetime),
	}
	leaf.KeyUsage, leaf.ExtKeyUsage, _ = csrobject.Usages(spec.Usages)
	if c.config.Edit != nil {
		c.config.Edit(leaf)
	}
	ca := c.cas.Load().signing
	issuer := ca.root
	if c.config.Intermediate {
		issuer, chain = ca.intermediate, ca.intermediate.Certificate
	}
	der, err := x509.CreateCertificate(rand.Reader, leaf, issuer.Leaf, leaf.PublicKey, issuer.PrivateKey)
	return append([][]byte{der}, chain...), err
}
