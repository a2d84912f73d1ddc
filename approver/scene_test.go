package approver_test

import (
	"bytes"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const (
	approved = "Approved NodeOwnsNames"
	pending  = "pending"
)

// A scene is a fake cluster under fake time. Change config before start.
type scene struct {
	*fake.Cluster
	t      *testing.T
	config approver.Config

	mu    sync.Mutex
	log   bytes.Buffer
	calls []string
	fault func(call string) error
}

func inScene(t *testing.T, play func(*scene)) {
	synctest.Test(t, func(t *testing.T) {
		s := &scene{t: t}
		s.Cluster = fake.New(fake.Config{Fault: s.observe, SignerDown: true})
		s.config = approver.Config{
			Requests: s.CSRs(), Nodes: s.Nodes(), Reserved: []string{"10.0.255.1"},
			AllowCIDRs: prefixes("10.0.0.0/16", "fd00::/64"), Logger: slog.New(slog.NewTextHandler(s, nil)),
		}
		play(s)
	})
}

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// start runs an approver until the test ends, and lets it do what it can.
func (s *scene) start() *approver.Approver {
	a := testpki.Must(approver.New(s.config))
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- a.Run(ctx) }()
	s.t.Cleanup(func() {
		cancel()
		if err := <-done; err != nil {
			s.t.Errorf("Run returned %v", err)
		}
	})
	synctest.Wait()
	return a
}

func (s *scene) observe(call fake.Call) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if call.Verb == "create" {
		return nil
	}
	text := call.Verb + " " + strings.TrimPrefix(call.Resource, "certificatesigning")
	s.calls = append(s.calls, text)
	if s.fault == nil {
		return nil
	}
	return s.fault(text)
}

// fail answers calls that start with prefix, such as "update" or "list nodes", with err. A nil err ends that.
func (s *scene) fail(prefix string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fault = func(call string) error {
		if strings.HasPrefix(call, prefix) {
			return err
		}
		return nil
	}
}

func (s *scene) count(prefix string) int {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(s.calls), func(call string) bool { return !strings.HasPrefix(call, prefix) }))
}

func (s *scene) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.log.Write(line)
}

func (s *scene) wantLog(text string, times int) {
	s.t.Helper()
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if got := strings.Count(s.log.String(), text); got != times {
		s.t.Errorf("the log has %q %d times, want %d:\n%s", text, got, times, &s.log)
	}
}

func (s *scene) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// pass lets time go by, and the approver come to rest.
func pass(d time.Duration) {
	time.Sleep(d)
	// After five minutes a watch can be renewed at any whole second, and no verdict is given in the moment after.
	if time.Now().Nanosecond() == 0 && d >= time.Minute {
		time.Sleep(time.Second / 2)
	}
	synctest.Wait()
}

func (s *scene) allConditions(name string) []certv1.CertificateSigningRequestCondition {
	synctest.Wait()
	requests := s.Requests()
	return requests[slices.IndexFunc(requests, func(r *certv1.CertificateSigningRequest) bool { return r.Name == name })].Status.Conditions
}

// conditions leaves out the one that tells why a request waits.
func (s *scene) conditions(name string) []certv1.CertificateSigningRequestCondition {
	return slices.DeleteFunc(s.allConditions(name), func(c certv1.CertificateSigningRequestCondition) bool { return c.Type == "Waiting" })
}

// want compares a request's conditions, each as "Type Reason".
func (s *scene) want(name, want string) {
	s.t.Helper()
	got, message := []string{}, ""
	for _, condition := range s.conditions(name) {
		got, message = append(got, string(condition.Type)+" "+condition.Reason), condition.Message
	}
	if len(got) == 0 {
		got = append(got, pending)
	}
	if strings.Join(got, ", ") != want {
		s.t.Errorf("the request is %s (%s), want %s", got, message, want)
	}
}

// A draft is a request before it is signed and filed.
type draft struct {
	x509.CertificateRequest
	object certv1.CertificateSigningRequest
	key    crypto.Signer
	user   string
	groups []string
}

// newDraft is what an honest node asks for.
func newDraft(node string, names ...string) *draft {
	d := &draft{key: testpki.NewKey(), user: "system:node:" + node, groups: []string{"system:nodes"}}
	d.Subject = pkix.Name{CommonName: d.user, Organization: []string{"system:nodes"}}
	d.object.GenerateName = "csr-"
	d.object.Spec.SignerName = certv1.KubeletServingSignerName
	d.object.Spec.Usages = []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageServerAuth}
	for _, name := range names {
		if ip, err := netip.ParseAddr(name); err == nil {
			d.IPAddresses = append(d.IPAddresses, ip.AsSlice())
		} else {
			d.DNSNames = append(d.DNSNames, name)
		}
	}
	return d
}

func (d *draft) file(cluster *fake.Cluster) (name string) {
	d.object.Spec.Request = encodeRequest(testpki.Must(x509.CreateCertificateRequest(rand.Reader, &d.CertificateRequest, d.key)))
	return testpki.Must(cluster.CSRsAs(d.user, d.groups...).Create(context.Background(), &d.object, metav1.CreateOptions{})).Name
}

func encodeRequest(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
}

func (s *scene) ask(node string, names ...string) (name string) {
	return newDraft(node, names...).file(s.Cluster)
}

// editedList shows the approver what a real API server would never send.
type editedList struct {
	approver.RequestClient
	edit func(*certv1.CertificateSigningRequestSpec)
}

func (c editedList) List(ctx context.Context, _ metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	list, err := c.RequestClient.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for i := range list.Items {
		c.edit(&list.Items[i].Spec)
	}
	return list, nil
}
