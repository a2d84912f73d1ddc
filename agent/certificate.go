package agent

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/store/secret"
	"github.com/certrotor/certrotor/trust"
)

// A Certificate is one for any signer, subject and names.
type Certificate struct {
	// Name starts the names of its files, and labels its status, logs and metrics.
	Name     string
	Spec     csr.Spec
	Template csr.Template
	KeyType  csr.KeyType
	// Keys, if set, makes and holds the keys in place of KeyType.
	Keys   keys.Provider
	Window jitter.Window

	// Dir keeps it, with Keep generations. They default to the Agent's Dir, and three.
	Dir  string
	Keep int
	// Secret, if set, keeps it in place of Dir, and lets replicas share it. A Dir then gets only its status.
	Secret types.NamespacedName
	// SecretLabels and SecretAnnotations go on that Secret.
	SecretLabels, SecretAnnotations map[string]string

	Credentials Credentials
	Output      Output
}

func (c Certificate) withDefaults(config Config) Certificate {
	c.Dir, c.Credentials = cmp.Or(c.Dir, config.Dir), cmp.Or(c.Credentials, config.defaultCredentials())
	return c
}

func (c Certificate) entryName() string { return c.Name }

func (c Certificate) inSecret() bool { return c.Secret != types.NamespacedName{} }

func (c Certificate) files() store.Config {
	return store.Config{Dir: c.Dir, Prefix: c.Name, Keep: c.Keep, Keys: c.Keys}
}

func (c Certificate) validate() error {
	_, templateErr := c.Template.Normalize()
	if err := errors.Join(disk.CheckPrefix(c.Name), c.Spec.Validate(), templateErr, c.KeyType.Validate(), c.Window.Validate(), c.Output.validate(c.Keys)); err != nil {
		return err
	}
	switch {
	case c.Dir == "" && !c.inSecret():
		return errors.New("no folder or Secret for the certificate is named")
	case c.inSecret() && len(validation.IsDNS1123Label(c.Secret.Namespace))+len(validation.IsDNS1123Subdomain(c.Secret.Name)) > 0:
		return fmt.Errorf("%q cannot name a Secret; write NAMESPACE/NAME, in lower-case letters, digits and dashes", c.Secret)
	case !c.inSecret() && len(c.SecretLabels)+len(c.SecretAnnotations) > 0:
		return errors.New("there are labels or annotations for a Secret, but no Secret is named")
	case !c.inSecret() && c.Output.Dir == "" && len(c.Output.CAs) > 0:
		return errCAsGoNowhere
	case c.Keep < 0:
		return fmt.Errorf("cannot keep %d generations; keep at least 1", c.Keep)
	}
	return secret.CheckMetadata(c.SecretLabels, c.SecretAnnotations)
}

func (c Certificate) claims(claimPath func(string) string) []string {
	if c.inSecret() {
		return append(c.Output.claims(claimPath), claimName(c.Name), "the Secret "+c.Secret.String())
	}
	return append(c.Output.claims(claimPath), claimName(c.Name), claimPath(c.files().CurrentPath()))
}

func (c Certificate) open(in *instance) error {
	a := in.agent
	// Credentials that cannot work are refused before they leave a folder behind.
	conn, err := a.connect(c.Credentials)
	if err != nil {
		return err
	}
	config := manager.Config{
		Spec: c.Spec, Template: new(c.Template), KeyType: c.KeyType, Keys: c.Keys, Window: c.Window,
		Client: kube.CSRs().On(conn, ""), Logger: a.log.With("certificate", c.Name),
	}
	cas, err := c.Output.followCAs(in, c.Name, c.Credentials)
	if err != nil {
		return err
	}
	if config.Store, err = c.openStore(in, conn, cas); err != nil {
		return err
	}
	m, err := manager.New(config)
	if err != nil {
		return err
	}
	kept := &certificate{name: c.Name, manager: m, files: c.files(), secret: c.Secret, window: c.Window, issuer: &issuerCheck{signer: c.Spec.SignerName}, bundles: &a.bundles}
	if cas != nil {
		kept.followOwnCAs(in, c.Output.CAs, cas)
	}
	if last := control.ReadReport(c.files()); last != nil && last.Signer == c.Spec.SignerName {
		kept.issuer.trustedBy = last.TrustedBy
	}
	in.add(&part{run: m.Run})
	in.add(&part{run: kept.followIssuer})
	in.keep(kept)
	from := kept.source()
	if shared, ok := config.Store.(*secret.Store); ok && len(c.Output.CAs)+len(c.SecretLabels)+len(c.SecretAnnotations) > 0 {
		from.refresh, kept.issuer.earlierCAs = shared.Refresh, shared.FirstCAs
	}
	from.cas = cas
	return c.Output.open(in, from)
}

func (c Certificate) openStore(in *instance, conn *kube.Conn, cas *trust.Syncer) (manager.Store, error) {
	if c.inSecret() {
		config := secret.Config{Name: c.Secret.Name, Keys: c.Keys, Labels: c.SecretLabels, Annotations: c.SecretAnnotations, Client: kube.Secrets().On(conn, c.Secret.Namespace)}
		if cas != nil {
			config.CAs = cas.Bundle
		}
		return secret.New(config)
	}
	if err := in.yieldToKubelet(in.agent.log, c.files()); err != nil {
		return nil, err
	}
	files, err := store.Open(c.files())
	if err != nil {
		return nil, err
	}
	in.add(&part{close: func() { _ = files.Close() }})
	return files, nil
}

// awaitingAnswer is the reason of a certificate whose CSR the cluster has.
const awaitingAnswer = "AwaitingAnswer"

// A certificate is one that a manager of this Agent keeps.
type certificate struct {
	agent   *Agent
	name    string
	manager *manager.Manager
	window  jitter.Window
	// files is where the commands status and renew find it, and also its store unless it has a secret.
	files  store.Config
	secret types.NamespacedName

	// issuer is nil for the Node's certificates, whose issuers the API server judges.
	issuer *issuerCheck
	// bundles are those that its issuer must stay in: the Agent's, and that of its own Output.
	bundles *latest.Value[bundles]

	// writable and warned are the results of the latest check.
	writable atomic.Pointer[health.Condition]
	warned   health.Conditions
}

// keep adds a certificate whose manager another part runs.
func (in *instance) keep(c *certificate) {
	c.agent, in.certificates = in.agent, append(in.certificates, c)
	p := &part{
		conditions: c.conditions, changed: c.manager.StatusChanged, close: c.awaitSignature,
		collector: func(string) prometheus.Collector { return metrics.Certificate(c.name, c.manager.Status) },
	}
	if c.files.Dir != in.agent.dir {
		p.run = c.pollRenewRequests
	}
	in.add(p)
}

func (c *certificate) conditions() health.Conditions {
	s, pair := c.manager.Status(), c.manager.Current()
	key := health.Check(health.KeyUsable, health.Readiness, "CannotSign", wrap("the key cannot sign", s.KeyErr))
	if s.KeyUnchecked && pair != nil {
		key = health.Await(health.KeyUsable, health.Readiness, "Unchecked", errors.New("the key has not been tried yet"))
	}
	stored := health.Check(health.Stored, health.Completion, "StoreFailed", s.StoreErr)
	stored.Final = errors.Is(s.StoreErr, store.ErrForeign)
	stored.Passing = s.StoreErr != nil && c.secret.Name != "" && !stored.Final
	if c.secret.Name == "" && errors.Is(s.StoreErr, manager.ErrSecondWriter) {
		stored.Blocks = health.Readiness
	}
	all := health.Conditions{key, stored}
	if pair == nil {
		valid := health.Await(health.Valid, health.Readiness, progress(s), fmt.Errorf("no %s certificate: %s", c.name, s))
		valid.Final = stored.Final
		all = append(all, valid)
	} else {
		var unusable error
		if s.Reason == manager.NotYetValid || s.Reason == manager.Rejected && c.issuer == nil && c.name == clientName {
			unusable = fmt.Errorf("the %s certificate is %s: %s", c.name, strings.ReplaceAll(string(s.Reason), "_", " "), s)
		}
		all = append(all, health.Await(health.Valid, health.Readiness, "Unusable", unusable), c.current(s, pair), c.issuerValid(s, pair))
	}
	if c.issuer != nil && pair != nil {
		if trustedBy, err := c.issuer.check(pair, c.bundles.Load()); len(trustedBy) > 0 {
			all = append(all, health.Check(health.Trusted, health.Readiness, "IssuerRetired", err))
		}
	}
	if writable := c.writable.Load(); writable != nil {
		all = append(all, *writable)
	}
	for i := range all {
		all[i].Certificate = c.name
	}
	return all
}

func wrap(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, err)
}

func progress(s manager.Status) (reason string) {
	if s.State == manager.Requesting && s.Stage != "" {
		return awaitingAnswer
	}
	return "Renewing"
}

// current holds up only the freshness of a certificate that is right, but due.
func (c *certificate) current(s manager.Status, pair *tls.Certificate) health.Condition {
	var err error
	if cas := c.agent.followedCAs.Load(); s.State != manager.Idle {
		err = fmt.Errorf("%s: %s", c.files.Prefix, s)
	} else if cas != nil && chain.Complete(pair, *cas, time.Now()) != pair {
		err = fmt.Errorf("%s: its chain lacks an intermediate", c.files.Prefix)
	}
	if s.Reason == "" || s.Reason == manager.Due || s.Reason == manager.Resumed {
		return health.Await(health.Current, health.Freshness, progress(s), err)
	}
	return health.Await(health.Current, health.Completion, progress(s), err)
}

// issuerValid names a CA that ends within chain.Notice, and has cut the certificate short or is in the last fifth of its life.
// Without that CA at hand, a renewal that gained no time gives it away.
func (c *certificate) issuerValid(s manager.Status, pair *tls.Certificate) health.Condition {
	cas := slices.Concat(*cmp.Or(c.agent.trustedCAs.Load(), new([]*x509.Certificate)), chain.Intermediates(pair))
	if c.bundles != nil {
		cas = append(cas, (*c.bundles.Load())[ownCAs].cas...)
	}
	var subject pkix.Name
	var end time.Time
	if ca := chain.FirstToEnd(pair.Leaf, cas); ca != nil && (!ca.NotAfter.After(pair.Leaf.NotAfter) || chain.NearsItsEnd(ca)) {
		subject, end = ca.Subject, ca.NotAfter
	} else if s.GainedNoTime {
		subject, end = pair.Leaf.Issuer, pair.Leaf.NotAfter
	}
	if end.IsZero() || time.Until(end) > chain.Notice {
		return health.Check(health.IssuerValid, health.Attention, "", nil)
	}
	condition := health.Check(health.IssuerValid, health.Attention, "CAExpiring",
		fmt.Errorf("the CA %q ends at %s, and no renewal lasts beyond that", subject, end.UTC().Format(time.RFC3339)))
	condition.Remedy = "renew or replace that CA"
	return condition
}

// check does the I/O that a condition needs, and logs those that only ask for attention, which nothing else does.
func (c *certificate) check() {
	if c.secret.Name == "" {
		c.writable.Store(new(health.Check(health.Writable, health.Attention, "NotWritable", wrap("the next certificate cannot be stored", disk.CheckWritable(c.files.Dir)))))
	}
	before := c.warned
	c.warned = slices.DeleteFunc(c.conditions().Unmet(health.Attention), func(condition health.Condition) bool { return condition.Blocks != health.Attention })
	for _, condition := range c.warned {
		if !slices.Contains(before, condition) {
			c.agent.log.Warn("the certificate needs attention", "certificate", c.name, "error", condition.String())
		}
	}
}

// awaitSignature lets a cancelled handshake finish with its device. An exit in the middle would leave a TPM's handle loaded.
func (c *certificate) awaitSignature() {
	if pair := c.manager.Current(); pair != nil && c.manager.Status().KeyErr == nil {
		_ = keys.Check(pair.PrivateKey)
	}
}

func (c *certificate) source() source {
	from := source{name: c.name, pair: c.manager, keys: c.files.Keys}
	if c.files.Dir != "" {
		from.marker = control.DeliveredPath(c.files)
	}
	if c.secret.Name == "" {
		from.certFile, from.keyFile = c.files.CurrentPath(), c.files.CurrentPath()
	}
	return from
}
