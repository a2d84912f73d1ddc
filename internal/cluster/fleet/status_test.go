package fleet_test

import (
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/trust"
)

func TestAReportIsWrittenOnlyOnAChange(t *testing.T) {
	onSite(t, 1, func(s *site) {
		h := s.hosts[0]
		wantWrites := func(when string, want int) {
			if s.pass(time.Minute); h.takeWrites() != want {
				s.Errorf("%s did not take %d writes", when, want)
			}
		}
		wantWrites("the first boot", 1)
		s.annotate(h.name, "heartbeat", "1")
		h.boot()
		wantWrites("a restart", 0)
		h.member.Node.Serving().Renew()
		wantWrites("a rotation", 1)
		s.annotate(h.name, fleet.ReportAnnotation, "overwritten")
		wantWrites("a repair", 1)
		s.wantWorst(fleet.Healthy, "")

		for range 600 {
			s.annotate(h.name, fleet.ReportAnnotation, "overwritten")
			s.pass(time.Second)
		}
		if writes := h.takeWrites(); writes < 55 || writes > 66 {
			s.Errorf("%d writes in ten minutes of changes", writes)
		}
	})
}

func TestAFailedWriteIsRepeated(t *testing.T) {
	onSite(t, 0, func(s *site) {
		s.configure(fake.Config{Decide: fake.ApproveAll, Fault: func(call fake.Call) error {
			return map[string]error{"patch": errors.New("broken")}[call.Verb]
		}})
		s.addHost().boot()
		s.pass(time.Minute)
		if s.wantWorst(fleet.Silent, "no report"); s.hosts[0].member.Unfinished() == nil {
			s.Error("nothing is left to do")
		}
		s.configure(fake.Config{})
		s.pass(time.Minute)
		if s.wantWorst(fleet.Healthy, ""); s.hosts[0].member.Unfinished() != nil {
			s.Error(s.hosts[0].member.Unfinished())
		}
	})
}

func TestANodeThatIsOffBecomesOverdueAndThenExpired(t *testing.T) {
	onSite(t, 2, func(s *site) {
		s.hosts[1].stop()
		s.pass(lifetime * 95 / 100)
		if f := s.wantWorst(fleet.Overdue, "past its deadline"); f.Name != "n01" || f.Invalid {
			s.Errorf("%+v", f)
		}
		s.pass(lifetime / 10)
		if f := s.wantWorst(fleet.Expired, "has expired"); !f.Invalid {
			s.Errorf("%+v", f)
		}
	})
}

func TestAStuckNodeHasItsRequestAndTheReason(t *testing.T) {
	for _, silent := range []bool{false, true} {
		onSite(t, 0, func(s *site) {
			h := s.addHost()
			h.silent = silent
			h.boot()
			s.configure(fake.Config{})
			h.member.Node.Serving().Renew()
			if s.pass(2 * time.Second); !silent {
				s.wantWorst(fleet.Healthy, "")
			}
			s.pass(time.Minute)
			i := slices.IndexFunc(s.Requests(), func(r *certv1.CertificateSigningRequest) bool { return len(r.Status.Conditions) == 0 })
			name := s.Requests()[i].Name
			s.wantWorst(fleet.Stuck, "serving request "+name+" awaits approval")
			if err := s.Deny(name, "not\x1b yours"); err != nil {
				s.Fatal(err)
			}
			s.pass(2 * time.Second)
			s.wantWorst(fleet.Stuck, "yours")
			if silent && h.takeWrites() > 0 {
				s.Error("it wrote a report")
			}
		})
	}
}

func TestTroubleWithTheCAsIsReported(t *testing.T) {
	onSite(t, 1, func(s *site) {
		old := s.CABundle()
		next := s.AddCA()
		s.publish(next)
		s.wantWorst(fleet.Stuck, "the API server does not verify")
		s.wantUnmet(fleet.Gates{Trusts: cas(next)}, 1)
		s.publish(old)
		s.wantWorst(fleet.Healthy, "")
		s.source.status.Store(&trust.Status{Sources: []trust.EndpointStatus{{Name: "file:x", Err: errors.New("gone"), Failures: 1}}})
		s.pass(5 * time.Second)
		s.wantWorst(fleet.Stuck, "the CAs from file:x: gone")
	})
}

func TestACAThatIsNotInTheKubeconfigOpensNoGate(t *testing.T) {
	onSite(t, 1, func(s *site) {
		path := filepath.Join(s.hosts[0].dir, "kubeconfig")
		if err := errors.Join(os.Remove(path), os.Mkdir(path, 0o700)); err != nil {
			s.Fatal(err)
		}
		next := cas(s.AddCA())
		s.publish(s.CABundle())
		s.wantWorst(fleet.Stuck, "kubeconfig")
		s.wantUnmet(fleet.Gates{Trusts: next}, 1)
	})
}

func TestAReportIsOnlyANodesWord(t *testing.T) {
	onSite(t, 0, func(s *site) {
		s.addHost()
		for text, why := range map[string]string{
			"":                            "it is damaged",
			`{"v": 1, "certificates": 7}`: "it is damaged",
			`{"v": 2, "certificates": 7}`: "takes a newer certrotor",
			`{"v": 1, "certificates": [{"notAfter": "2030-01-01T00:00:00+24:00"}]}`: "impossible date",
			`{"v": 1}`:                "it has no certificate",
			strings.Repeat(" ", 4097): "longer than 4096 bytes",
			`{"v": 1, "certificates": [{"name": "a"}, {"name": "a"}]}`: "one certificate twice",
		} {
			s.annotate("n00", fleet.ReportAnnotation, text)
			s.wantWorst(fleet.Silent, why)
			s.wantUnmet(fleet.Gates{IssuedBy: cas(s.CABundle())}, 1)
		}
		s.annotate("n00", fleet.ReportAnnotation, `{"v": 1, "certificates": [{"name": "a\u001b[2J\tb", "problem": "`+strings.Repeat("é", 1000)+`"}]}`)
		if f := s.wantWorst(fleet.Stuck, "no a [2J b certificate"); len(f.Report.Certificates[0].Problem) > 300 {
			s.Error("a text is not cut")
		}
		s.wantUnmet(fleet.Gates{IssuedBy: cas(s.CABundle())}, 1)
	})
}

// TestVersion1 has a report as the first release with reports wrote it.
func TestVersion1(t *testing.T) {
	onSite(t, 0, func(s *site) {
		s.addHost()
		ca := cas(s.CABundle())
		s.annotate("n00", fleet.ReportAnnotation, fmt.Sprintf(`{"v":1,"certificates":[{"name":"client","notAfter":"2001-01-01T00:00:00Z",`+
			`"rotateAt":"2000-10-01T00:00:00Z","issuer":"CN=ca","issuerKeys":["%.10x"],"state":"idle"},`+
			`{"name":"serving","notAfter":"2001-01-01T00:00:00Z","rotateAt":"2000-10-01T00:00:00Z","issuerKeys":["%.10[1]x"]}],"cas":["%.10[1]x"]}`,
			sha256.Sum256(ca[0].RawSubjectPublicKeyInfo)))
		s.wantWorst(fleet.Healthy, "")
		s.wantUnmet(fleet.Gates{IssuedBy: ca}, 0)
		s.wantShut(fleet.Gates{Trusts: ca}, "upgrade its agent")
	})
}

func TestAReportOfManyCertificatesKeepsTheNodesOwnAndTheWorst(t *testing.T) {
	onSite(t, 0, func(s *site) {
		others := map[string]*manager.Manager{}
		for i := range 100 {
			others[fmt.Sprint("service-", i)] = testpki.Must(manager.New(manager.Config{
				Spec: csr.Spec{SignerName: "example.com/signer", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}}, Template: &csr.Template{DNSNames: []string{"a.test"}}, Client: s.CSRs(), Logger: slog.New(slog.DiscardHandler),
			}))
			testrun.Start(s.T, others[fmt.Sprint("service-", i)].Run)
		}
		h := s.addHost()
		h.others = others
		h.boot()
		s.configure(fake.Config{})
		others["service-77"].Renew()
		h.boot()
		s.pass(time.Minute)
		s.wantWorst(fleet.Stuck, "service-77: request")
		s.wantUnmet(fleet.Gates{IssuedBy: cas(s.CABundle())}, 0)
	})
}

// An absentDevice makes keys that then cannot be used.
type absentDevice struct{ testpki.Vault }

type absentKey struct{ crypto.Signer }

func (*absentDevice) Generate() (crypto.Signer, error) { return absentKey{testpki.NewKey()}, nil }

func (*absentDevice) Encode(crypto.Signer) (*pem.Block, error) { return new(pem.Block), nil }

func (absentKey) Check() error { return errors.New("the TPM is away") }

func TestAKeyThatCannotSignIsReported(t *testing.T) {
	onSite(t, 0, func(s *site) {
		db := testpki.Must(manager.New(manager.Config{
			Spec: csr.Spec{SignerName: "example.com/signer", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}}, Template: &csr.Template{DNSNames: []string{"a.test"}},
			Client: s.CSRs(), Keys: new(absentDevice), Logger: slog.New(slog.DiscardHandler),
		}))
		testrun.Start(s.T, db.Run)
		h := s.addHost()
		h.others = map[string]*manager.Manager{"db": db}
		h.boot()
		s.pass(time.Minute)
		if f := s.wantWorst(fleet.Stuck, "db: the TPM is away"); f.Invalid {
			s.Errorf("there is no certificate: %q", f.Why)
		}
	})
}

func TestTheIssuerGateNeedsToKnowTheKubeletsCertificate(t *testing.T) {
	onSite(t, 0, func(s *site) {
		h, serving := s.addHost(), testpki.NewCA("serving")
		h.noServing = true
		h.boot()
		s.pass(time.Minute)
		gate := fleet.Gates{IssuedBy: cas(slices.Concat(s.CABundle(), serving.Cert))}
		s.wantWorst(fleet.Healthy, "")
		s.wantShut(gate, "its serving certificate is unknown")
		h.writeKubeletFile("kubelet-server", testpki.NewCA("serving").Leaf())
		s.pass(time.Minute)
		s.wantShut(gate, "from another CA")
		h.writeKubeletFile("kubelet-server", serving.Leaf(testpki.Valid(0, time.Hour)))
		s.pass(time.Minute)
		s.wantUnmet(gate, 0)
		s.pass(time.Hour)
		s.wantWorst(fleet.Expired, "the serving certificate has expired")
	})
}

func TestTheTrustGateNeedsACopyThatLasts(t *testing.T) {
	const day = 24 * time.Hour
	onSite(t, 1, func(s *site) {
		ca := testpki.NewCA("new", testpki.Valid(0, 100*day))
		template := *ca.TLS.Leaf
		template.NotAfter = time.Now().Add(2 * day)
		short := pemfile.EncodeCertificates(testpki.Must(x509.CreateCertificate(rand.Reader, &template, &template, template.PublicKey, ca.TLS.PrivateKey)))
		gate := fleet.Gates{Trusts: cas(ca.Cert)}
		s.publish(slices.Concat(s.CABundle(), short))
		s.wantShut(gate, "before the one in the file")
		s.wantShut(fleet.Gates{Trusts: cas(slices.Concat(short, ca.Cert))}, "before the one in the file")
		s.publish(slices.Concat(s.CABundle(), short, ca.Cert))
		for after, want := range map[time.Duration]int{0: 0, 92 * day: 0, 94 * day: 1, 101 * day: 1} {
			if f := fleet.Judge(testpki.Must(s.view.Nodes()), gate, time.Now().Add(after))[0]; len(f.Unmet) != want {
				s.Errorf("after %v: %q", after, f.Unmet)
			}
		}
	})
}

func TestANotReadyNodeIsNotHealthy(t *testing.T) {
	onSite(t, 1, func(s *site) {
		for _, c := range []struct {
			status corev1.ConditionStatus
			reason string
			want   fleet.State
			why    string
		}{
			{corev1.ConditionFalse, "KubeletNotReady", fleet.Degraded, "NotReady: no [2J runtime"},
			{corev1.ConditionUnknown, "NodeStatusUnknown", fleet.Degraded, "NotReady"},
			{corev1.ConditionUnknown, "NodeStatusNeverUpdated", fleet.Healthy, ""},
			{corev1.ConditionTrue, "KubeletReady", fleet.Healthy, ""},
		} {
			object := s.hosts[0].member.Node.Object().DeepCopy()
			object.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: c.status, Reason: c.reason, Message: "no\x1b[2J runtime"}}
			s.SetNode(object)
			s.pass(time.Second)
			s.wantWorst(c.want, c.why)
		}
	})
}

func TestClonesAreNeverHealthyUntilOneIsGone(t *testing.T) {
	for _, copied := range []bool{false, true} {
		onSite(t, 1, func(s *site) {
			h := s.hosts[0]
			clone := &host{site: s, name: h.name, dir: s.TempDir(), stop: func() {}}
			testfiles.Write(filepath.Join(clone.dir, "bootstrap"), s.server.BootstrapKubeconfig())
			for _, file := range []string{"kubelet-client-current.pem", "kubelet-server-current.pem"} {
				if copied {
					testfiles.Write(filepath.Join(clone.dir, file), testfiles.Read(filepath.Join(h.dir, file)))
				}
			}
			clone.boot()
			s.pass(10 * time.Second)
			h.takeWrites()
			for range 600 {
				s.wantWorst(fleet.Degraded, "two agents write")
				s.pass(time.Second)
			}
			if writes := h.takeWrites(); writes > 21 {
				s.Errorf("%d writes in ten minutes", writes)
			}
			s.wantShut(fleet.Gates{Trusts: cas(s.CABundle())}, "one clone")
			s.wantRenew(cas(s.CABundle()), "map[unconfirmed:1]")
			clone.stop()
			s.pass(3 * time.Minute)
			s.wantWorst(fleet.Healthy, "")
		})
	}
}

func TestTheAgentsLastingConditionsNeedAttention(t *testing.T) {
	onSite(t, 1, func(s *site) {
		h, gate := s.hosts[0], fleet.Gates{IssuedBy: cas(s.CABundle())}
		h.takeWrites()
		h.setConditions(health.Check("Stored", health.Readiness, "", nil), health.Await("Issued", health.Readiness, "Pending", errors.New("503")))
		if s.wantWorst(fleet.Healthy, ""); h.takeWrites() != 0 {
			s.Error("a passing condition was written")
		}
		expiring := health.Condition{Type: "IssuerValid", State: health.Unknown, Reason: "CAExpiring", Message: "CN=ca\x1b ends", Remedy: "replace it"}
		h.setConditions(expiring)
		s.wantWorst(fleet.Degraded, "CN=ca  ends; replace it")
		s.wantUnmet(gate, 0)
		h.setConditions(expiring, health.Check("Delivered", health.Completion, "HookFailed", errors.New("the hook failed")))
		s.wantWorst(fleet.Degraded, "the hook failed; CN=ca")
		s.wantShut(gate, "older certificates")
		h.setConditions()
		s.wantWorst(fleet.Healthy, "")
	})
}

func TestAFullReportStaysReadable(t *testing.T) {
	onSite(t, 1, func(s *site) {
		bundle := s.CABundle()
		for range 100 {
			bundle = append(bundle, testpki.NewCA("other").Cert...)
		}
		s.publish(bundle)
		var conditions []health.Condition
		for i := range 1000 {
			conditions = append(conditions, health.Check(fmt.Sprint("Type", i%10), health.Attention, strings.Repeat("R", 99), errors.New(strings.Repeat(`"`, 999))))
		}
		s.hosts[0].setConditions(conditions...)
		r := s.wantWorst(fleet.Degraded, "(and 99 more)").Report
		if len(r.Conditions) != 4 || len(r.Conditions[0].Reason) != 40 || len(r.Certificates) != 2 || len(r.CAs) < 16 || len(r.CAEnds) != len(r.CAs) {
			s.Errorf("%+v", r)
		}
	})
}

func TestAReportIsCutToItsLimitsWhenItIsRead(t *testing.T) {
	onSite(t, 0, func(s *site) {
		s.addHost()
		s.annotate("n00", fleet.ReportAnnotation, `{"v":1,"certificates":[{"name":"a"}],"cas":[`+strings.Repeat(`"a",`, 500)+`"a"],`+
			`"conditions":[`+strings.Repeat(`{"type":"A"},`, 50)+`{}]}`)
		if f := s.wantWorst(fleet.Stuck, "A does not hold"); len(f.Report.CAs) != 64 || len(f.Report.Conditions) != 4 || len(f.Conditions) != 1 {
			s.Errorf("%+v", f)
		}
	})
}

func TestAnOutageWritesNoReport(t *testing.T) {
	for _, outage := range []error{apierrors.NewServiceUnavailable("away"), apierrors.NewTooManyRequests("busy", 1)} {
		onSite(t, 1, func(s *site) {
			h := s.hosts[0]
			sourceFails := func(err error) {
				s.source.status.Store(&trust.Status{Sources: []trust.EndpointStatus{{Name: "configmap:x", Err: err, Failures: 1}}})
				s.pass(time.Minute)
			}
			sourceFails(errors.New("it does not exist"))
			h.takeWrites()
			s.configure(fake.Config{Decide: fake.ApproveAll, Fault: func(call fake.Call) error {
				if call.Verb == "patch" {
					return nil
				}
				return outage
			}})
			s.CloseWatches()
			h.member.Node.Serving().Renew()
			sourceFails(outage)
			sourceFails(&url.Error{Op: "Get", Err: io.EOF})
			if writes := h.takeWrites(); writes != 0 {
				s.Errorf("%d writes", writes)
			}
		})
	}
}

func TestALastingAPIErrorIsReported(t *testing.T) {
	onSite(t, 1, func(s *site) {
		s.configure(fake.Config{Fault: func(call fake.Call) error {
			return map[string]error{"create": apierrors.NewForbidden(certv1.Resource("certificatesigningrequests"), "", errors.New("no role"))}[call.Verb]
		}})
		s.hosts[0].member.Node.Serving().Renew()
		s.pass(time.Minute)
		s.wantWorst(fleet.Stuck, "no role")
	})
}

func TestHeartbeatsAndBurstsOfChangesCostFewDrafts(t *testing.T) {
	onSite(t, 1, func(s *site) {
		h := s.hosts[0]
		h.drafts.Store(0)
		for i := range 100 {
			s.annotate(h.name, "heartbeat", fmt.Sprint(i))
		}
		if drafts := h.drafts.Load(); drafts != 0 {
			s.Errorf("%d drafts for heartbeats", drafts)
		}
		for range 1000 {
			h.conditions.Store(new(health.Conditions))
			s.pass(time.Millisecond)
		}
		if drafts := h.drafts.Load(); drafts > 5 {
			s.Errorf("%d drafts in a second", drafts)
		}
	})
}

func TestChangedTellsWhenNothingIsLeftToDo(t *testing.T) {
	onSite(t, 1, func(s *site) {
		h := s.hosts[0]
		for _, change := range []func(){h.boot, func() { s.AddCA(); s.source.Store(new(s.CABundle())) }} {
			change()
			for changed := h.member.Changed(); h.member.Unfinished() != nil || h.member.Node.Object() == nil; changed = h.member.Changed() {
				select {
				case <-changed:
				case <-time.After(time.Minute):
					s.Fatal("no word, and now:", h.member.Unfinished())
				}
			}
		}
	})
}
