package agent

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust"
)

// A Trust carries a CA bundle from sources to targets, if it has any, and to [Agent.Pool].
// A [Certificate] whose issuer leaves the bundle is replaced, and is not ready until then.
type Trust struct {
	// Name labels its status, logs and metrics. The first is trust-1 by default, and so on.
	Name string
	// Logger defaults to the Agent's, and Cluster to Credentials.
	trust.Config
	Credentials Credentials
}

func (t Trust) withDefaults(config Config, index int) Trust {
	t.Name, t.Credentials = cmp.Or(t.Name, fmt.Sprint("trust-", index+1)), cmp.Or(t.Credentials, config.defaultCredentials())
	return t
}

func (t Trust) entryName() string { return t.Name }

func (t Trust) validate() error {
	if len(t.Sources) == 0 {
		return errors.New("a CA bundle needs at least one source")
	}
	return cmp.Or(disk.CheckPrefix(t.Name), validateTrust(t.Config))
}

func validateTrust(config trust.Config) error {
	// The node that gives the credentials may not exist yet.
	config.Cluster = func() (*rest.Config, error) { return new(rest.Config), nil }
	config.Logger = slog.New(slog.DiscardHandler)
	_, err := trust.New(config)
	return err
}

func (t Trust) claims(claimPath func(string) string) []string {
	claims := []string{claimName(t.Name)}
	for _, target := range t.Targets {
		if path, isFile := strings.CutPrefix(string(target), "file:"); isFile {
			claims = append(claims, claimPath(path))
		} else {
			claims = append(claims, string(target))
		}
	}
	return claims
}

func (t Trust) open(in *instance) error {
	a := in.agent
	t.Logger = cmp.Or(t.Logger, a.log.With("entry", t.Name))
	if t.Cluster == nil {
		t.Cluster = func() (*rest.Config, error) { return a.restConfig(t.Credentials) }
	}
	syncer, err := trust.New(t.Config)
	if err != nil {
		return err
	}
	in.add(&part{run: syncer.Run, collector: func(string) prometheus.Collector { return metrics.NamedTrust(t.Name, syncer.Status) }})
	in.add(&part{close: func() { a.setBundle(t.Name, nil, nil) }, run: func(ctx context.Context) error {
		for range latest.Changes(ctx, syncer.Changed) {
			a.setBundle(t.Name, t.Sources, syncer.Bundle())
			in.noteChange()
		}
		return nil
	}})
	in.add(in.watched(func() health.Conditions {
		status := syncer.Status()
		return append(bundleConditions((*a.bundles.Load())[t.Name].cas, syncer.Ready()),
			endpointCondition(health.SourcesRead, status.Sources), endpointCondition(health.Delivered, status.Targets))
	}, syncer.StatusChanged))
	return nil
}

// bundles has the CAs of each Trust that has any, by its name. It is replaced, never modified.
type bundles map[string]bundle

type bundle struct {
	cas []*x509.Certificate
	// label stands for its sources, so that a Trust which is pointed at other peers counts as a new one.
	label string
}

func newBundle(cas []*x509.Certificate, sources []trust.Source) bundle {
	return bundle{cas, fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, sources)))}
}

// ownCAs names the bundle of a certificate's Output.
const ownCAs = "for ca.crt"

// followOwnCAs adds that bundle to the Agent's, for this certificate alone.
func (c *certificate) followOwnCAs(in *instance, sources []trust.Source, syncer *trust.Syncer) {
	c.bundles = new(latest.Value[bundles])
	c.bundles.Store(&bundles{})
	in.add(&part{run: func(ctx context.Context) error {
		for range latest.Changes(ctx, syncer.Changed, in.agent.bundles.Changed) {
			next := maps.Clone(*in.agent.bundles.Load())
			if contents, err := pemfile.ParseBundle(syncer.Bundle()); err == nil {
				next[ownCAs] = newBundle(contents.Certificates, sources)
			}
			c.bundles.Store(&next)
			in.noteChange()
		}
		return nil
	}})
}

// setBundle takes nil for a Trust that has none, or has closed. Its Pool then keeps the last CAs.
func (a *Agent) setBundle(name string, sources []trust.Source, text []byte) {
	a.settingBundle.Lock()
	defer a.settingBundle.Unlock()
	next := maps.Clone(*a.bundles.Load())
	delete(next, name)
	if contents, err := pemfile.ParseBundle(text); err == nil {
		next[name] = newBundle(contents.Certificates, sources)
		_ = a.Pool(name).Set(text) // The entry's conditions tell of CAs that have all expired.
	}
	a.bundles.Store(&next)
}

// Pool returns the CAs of the named Trust, for [reload.ServerConfig] and [reload.ClientConfig].
// It trusts nobody until that entry has a bundle, and it needs no Run.
func (a *Agent) Pool(name string) *reload.Pool {
	pool, _ := a.pools.LoadOrStore(name, reload.EmptyPool())
	return pool.(*reload.Pool)
}

// An issuerCheck follows which bundle has a certificate's issuer. A bundle that never had it may be for other peers.
type issuerCheck struct {
	signer string
	mu     sync.Mutex
	// trustedBy has the labels of the bundles that have had it. It passes to a successor that no bundle has.
	trustedBy []string
	// earlierCAs, if set, returns what ownCAs had before this run, for an entry that has no folder to remember it in.
	earlierCAs func() []byte
	// err is the result for pair and bundles.
	pair    *tls.Certificate
	bundles *bundles
	err     error
}

func (c *issuerCheck) check(pair *tls.Certificate, all *bundles) (trustedBy []string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if pair == nil || pair == c.pair && all == c.bundles {
		return c.trustedBy, c.err
	}
	var having []string
	for _, b := range *all {
		if chain.EndsIn(pair, b.cas) {
			having = append(having, b.label)
		}
	}
	if own, known := (*all)[ownCAs]; known && c.earlierCAs != nil {
		if earlier, _ := pemfile.ParseBundle(c.earlierCAs()); chain.EndsIn(pair, earlier.Certificates) {
			c.trustedBy = append(c.trustedBy, own.label)
		}
		c.earlierCAs = nil
	}
	if c.pair == nil || pair.Leaf.Equal(c.pair.Leaf) || len(having) == 0 {
		having = append(having, c.trustedBy...)
	}
	c.pair, c.bundles, c.err, c.trustedBy = pair, all, nil, slices.Compact(slices.Sorted(slices.Values(having)))
	for _, name := range slices.Sorted(maps.Keys(*all)) {
		if b := (*all)[name]; slices.Contains(c.trustedBy, b.label) && !chain.EndsIn(pair, b.cas) {
			c.err = fmt.Errorf("the bundle %s no longer has its issuer, %q", name, pair.Leaf.Issuer)
		}
	}
	return c.trustedBy, c.err
}

// followIssuer has a certificate replaced whose issuer has left its bundle.
func (c *certificate) followIssuer(ctx context.Context) error {
	for range latest.Changes(ctx, c.manager.Changed, c.bundles.Changed) {
		pair := c.manager.Current()
		_, err := c.issuer.check(pair, c.bundles.Load())
		c.manager.SetRejected(pair, err)
	}
	return nil
}

// endpointCondition is passing while the endpoints are unread, or the API server is away.
func endpointCondition(kind string, endpoints []trust.EndpointStatus) health.Condition {
	var passing, lasting error
	for _, endpoint := range endpoints {
		switch err := wrap(endpoint.Name, endpoint.Err); {
		case endpoint.Failures == 0 || retry.IsPassing(err) && !strings.HasPrefix(endpoint.Name, "sftp:"):
			passing = errors.Join(passing, err)
		default:
			lasting = errors.Join(lasting, err)
		}
	}
	if lasting != nil {
		return health.Check(kind, health.Completion, "SyncFailed", lasting)
	}
	return health.Await(kind, health.Completion, "NotSynced", passing)
}

// bundleConditions judge the CAs of a Trust, which are nil until it has any.
func bundleConditions(cas []*x509.Certificate, unready error) health.Conditions {
	if cas == nil {
		return health.Conditions{health.Await(health.Valid, health.Readiness, "NoBundle", cmp.Or(unready, errors.New("no bundle yet")))}
	}
	var ending error
	if last := chain.LastToEnd(cas); last != nil {
		ending = fmt.Errorf("the last CA of the bundle ends at %s", last.NotAfter.UTC().Format(time.RFC3339))
	}
	return health.Conditions{health.Check(health.Valid, health.Readiness, "Expired", unready), health.Check(health.IssuerValid, health.Attention, "CAExpiring", ending)}
}
