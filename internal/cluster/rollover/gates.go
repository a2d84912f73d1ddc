package rollover

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// A check returns what is still wrong, a line for each thing. Its context lasts as long as its gate.
type check func(context.Context) []string

const (
	checkPeriod, sayPeriod = time.Second, 20 * time.Second
	requestTime            = 10 * time.Second
	// probeUser has no rights. Whether a server knows it shows which CAs that server trusts.
	probeUser = "certrotor-rollover"
)

// gate returns once all checks pass together.
func (r *Rollover) gate(ctx context.Context, limit time.Duration, checks ...check) error {
	before := r.record.To
	switch problems := r.await(ctx, limit, checks...); {
	case ctx.Err() != nil:
		return errors.New("interrupted; the same command carries on")
	case r.record.To != before:
		return errTurned
	case len(problems) > 0:
		r.list("The gate is shut:", problems)
		return ErrShut
	}
	return nil
}

// await returns what is still wrong at the limit. It makes at least one round, and ends early if the rollover is turned back.
func (r *Rollover) await(ctx context.Context, limit time.Duration, checks ...check) (problems []string) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	end, said, before := time.Now().Add(limit), time.Now(), r.record.To
	for {
		problems = nil
		for _, run := range checks {
			problems = append(problems, run(ctx)...)
		}
		if len(problems) == 0 || !time.Now().Before(end) || !wallclock.Sleep(ctx, checkPeriod) {
			return problems
		}
		if rec, err := r.read(ctx); err == nil && r.record.Begun {
			_ = r.follow(rec)
		}
		if r.record.To != before {
			return problems
		}
		if time.Since(said) > sayPeriod {
			r.Say("  waiting for %s", strings.TrimSuffix(fmt.Sprintf("%s (and %d more)", problems[0], len(problems)-1), " (and 0 more)"))
			said = time.Now()
		}
	}
}

// once makes a check of one request.
func once(what string, try func(context.Context) error) check {
	return func(ctx context.Context) []string {
		ctx, cancel := context.WithTimeout(ctx, requestTime)
		defer cancel()
		if err := try(ctx); err != nil {
			return []string{what + ": " + err.Error()}
		}
		return nil
	}
}

func (r *Rollover) kubeconfigs(ctx context.Context) []string {
	return once("this host", r.CheckKubeconfigs)(ctx)
}

// bundles wants a CA in each namespace's kube-root-ca.crt and in cluster-info, or in none of them.
func (r *Rollover) bundles(ca authority.CA, wanted bool) check {
	return func(ctx context.Context) (problems []string) {
		look := func(object *corev1.ConfigMap, bundle []byte) {
			cas, _ := pemfile.ParseBundle(bundle)
			if slices.ContainsFunc(cas.Certificates, func(other *x509.Certificate) bool { return fleet.KeyID(other) == idOf(ca) }) != wanted {
				problems = append(problems, fmt.Sprintf("the ConfigMap %s/%s: it is not up to date", object.Namespace, object.Name))
			}
		}
		rootErr := kube.ConfigMaps().On(r.conn, "").Stream(listwatch.ByName("kube-root-ca.crt")).Each(ctx, func(object *corev1.ConfigMap) {
			look(object, []byte(object.Data["ca.crt"]))
		})
		err := kube.ConfigMaps().On(r.conn, metav1.NamespacePublic).Stream(listwatch.ByName("cluster-info")).Each(ctx, func(object *corev1.ConfigMap) {
			if config, err := clientcmd.Load([]byte(object.Data["kubeconfig"])); err == nil {
				for _, cluster := range config.Clusters {
					look(object, cluster.CertificateAuthorityData)
				}
			}
		})
		if err := cmp.Or(rootErr, err); err != nil {
			return []string{"the ConfigMaps: " + err.Error()}
		}
		return problems
	}
}

// asProbeUser returns the credentials of probeUser, from ca.
func asProbeUser(ca authority.CA) (config rest.TLSClientConfig, err error) {
	key, err := csr.P256.Generate()
	if err != nil {
		return config, err
	}
	cert, err := ca.SignClient(pkix.Name{CommonName: probeUser}, key.Public(), 10*time.Minute)
	if err != nil {
		return config, err
	}
	config.CertData = pemfile.EncodeCertificates(cert.Raw)
	config.KeyData, err = pemfile.EncodeKey(key)
	return config, err
}

// takes asks a server, on a new connection, whether it accepts client certificates from ca.
// It does not verify the server, since the request has nothing to steal and other checks do that.
func takes(ctx context.Context, server, path string, ca authority.CA, wanted bool) error {
	credentials, err := asProbeUser(ca)
	if err != nil {
		return err
	}
	credentials.Insecure = true
	conn, err := kube.Connect(&rest.Config{Host: server, TLSClientConfig: credentials})
	if err != nil {
		return err
	}
	defer conn.CloseIdle()
	// A client shows no certificate whose issuer the server has not named, and is then anonymous.
	err = conn.Get(ctx, path)
	refused := apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) && strings.Contains(err.Error(), "system:anonymous")
	switch {
	case err != nil && !refused && !apierrors.IsForbidden(err):
		return err
	case refused && wanted:
		return errors.New("it refuses client certificates from the CA " + idOf(ca))
	case !refused && !wanted:
		return errors.New("it still accepts client certificates from the CA " + idOf(ca))
	}
	return nil
}

func (r *Rollover) apiServer(ca authority.CA, wanted bool) check {
	return once("this host's API server", func(ctx context.Context) error { return takes(ctx, r.conn.RESTConfig().Host, "api", ca, wanted) })
}

// signer has a CSR signed.
func (r *Rollover) signer(ctx context.Context) []string {
	return once("the signer", func(ctx context.Context) error {
		key, err := csr.P256.Generate()
		if err != nil {
			return err
		}
		spec := csr.Spec{SignerName: certv1.KubeAPIServerClientSignerName, Usages: []certv1.KeyUsage{certv1.UsageClientAuth}, Lifetime: 10 * time.Minute}
		request, err := csr.New(key, spec, csr.Template{Subject: pkix.Name{CommonName: probeUser}})
		if err != nil {
			return err
		}
		api := selfApproved{kube.CSRs().On(r.conn, "")}
		defer func() { _ = api.Delete(ctx, request.Name(), metav1.DeleteOptions{}) }()
		var pair *tls.Certificate
		if pair, err = request.Obtain(ctx, api, func(csr.Stage) {}); err == nil && !r.to.Signed(pair.Leaf) {
			err = errors.New("it does not sign with the CA " + r.record.To + " yet")
		}
		return err
	})(ctx)
}

type selfApproved struct {
	*kube.Resource[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]
}

func (s selfApproved) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	created, err := s.Resource.Create(ctx, request, options)
	if err != nil {
		return nil, err
	}
	created.Status.Conditions = []certv1.CertificateSigningRequestCondition{{Type: certv1.CertificateApproved, Status: corev1.ConditionTrue, Reason: "Rollover"}}
	return s.UpdateApproval(ctx, created.Name, created, metav1.UpdateOptions{})
}

// followNodes returns after the first list. The View stays current until stop is called, or ctx ends.
func (r *Rollover) followNodes(ctx context.Context, selector string) (view *fleet.View, stop func(), err error) {
	if view, err = fleet.NewView(r.Admin, selector); err != nil {
		return nil, nil, err
	}
	ctx, stop = context.WithCancel(ctx)
	unlisted, listed := context.WithTimeout(ctx, 2*time.Minute)
	defer listed()
	go view.Follow(ctx, func() bool {
		if !retry.IsPassing(view.Err()) {
			listed()
		}
		return true
	})
	<-unlisted.Done()
	return view, stop, nil
}

// A nodeCheck returns what is wrong with one node. It may be called for several at once.
type nodeCheck func(context.Context, fleet.Node) error

// nodes checks each selected node until it has passed once, so that a large cluster need not be well all in one moment.
func (r *Rollover) nodes(selector string, checks ...nodeCheck) check {
	var view *fleet.View
	passed := map[string]bool{}
	return func(ctx context.Context) (problems []string) {
		var nodes []fleet.Node
		var err error
		if view == nil {
			view, _, err = r.followNodes(ctx, selector)
		}
		if err == nil {
			nodes, err = view.Nodes()
		}
		if err != nil {
			return []string{"the Nodes: " + err.Error()}
		}
		var mu sync.Mutex
		var checking errgroup.Group
		checking.SetLimit(64)
		for _, n := range slices.DeleteFunc(nodes, func(n fleet.Node) bool { return passed[n.Name] }) {
			checking.Go(func() error {
				ctx, cancel := context.WithTimeout(ctx, requestTime)
				defer cancel()
				var err error
				for i := 0; err == nil && i < len(checks); i++ {
					err = checks[i](ctx, n)
				}
				mu.Lock()
				defer mu.Unlock()
				if passed[n.Name] = err == nil; err != nil {
					problems = append(problems, n.Name+": "+err.Error())
				}
				return nil
			})
		}
		_ = checking.Wait()
		slices.Sort(problems)
		return problems
	}
}

// isReady is the check before anything is changed.
func (r *Rollover) isReady(ctx context.Context, n fleet.Node) error {
	switch {
	case n.Report == nil || n.HasKubelet() && !n.Report.Adopted:
		return errors.New("it is not adopted")
	case n.NotReady() != "":
		return errors.New(n.NotReady())
	}
	return cmp.Or(n.IsIssuedBy(ctx, r.from.Cert, r.to.Cert), r.apiServerReaches(ctx, n))
}

func (r *Rollover) trusts(_ context.Context, n fleet.Node) error {
	if n.Report != nil && n.HasKubelet() && !n.Report.Adopted {
		return errors.New("it is not adopted")
	}
	return n.Trusts(r.to.Cert)
}

func (r *Rollover) isIssued(ctx context.Context, n fleet.Node) error {
	return n.IsIssuedBy(ctx, r.to.Cert)
}

func (r *Rollover) hasDropped(_ context.Context, n fleet.Node) error {
	if slices.Contains(n.Trusted(), r.record.From) {
		return errors.New("it still trusts the CA " + r.record.From)
	}
	return nil
}

// kubeletTakes also shows that the kubelet trusts the API server, which it asks what the client may do.
func (r *Rollover) kubeletTakes(ca authority.CA, wanted bool) nodeCheck {
	return func(ctx context.Context, n fleet.Node) error {
		if !n.HasKubelet() {
			return nil
		}
		if err := takes(ctx, "https://"+n.KubeletAddress(), "healthz", ca, wanted); err != nil {
			return fmt.Errorf("its kubelet: %w", err)
		}
		return nil
	}
}

// apiServerReaches takes the path of kubectl logs.
func (r *Rollover) apiServerReaches(ctx context.Context, n fleet.Node) error {
	if !n.HasKubelet() {
		return nil
	}
	if err := r.conn.Get(ctx, "api/v1/nodes/"+n.Name+"/proxy/healthz"); err != nil {
		return fmt.Errorf("the API server cannot reach its kubelet: %w", err)
	}
	return nil
}
