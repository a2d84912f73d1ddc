package fake_test

import (
	"strings"
	"testing"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func (p party) create(t *testing.T) {
	request := draft()
	request.Spec.Username, request.Status.Certificate = "someone-else", testpki.NewCA("ca").Cert
	got := p.file(t, request)
	if got.Spec.Username != "admin" || got.Status.Certificate != nil || got.UID == "" || got.ResourceVersion == "" || got.CreationTimestamp.IsZero() {
		t.Errorf("created %v", got)
	}
	_, err := p.Create(t.Context(), request, metav1.CreateOptions{})
	wantReason(t, "a second create", err, metav1.StatusReasonAlreadyExists)

	wantReason(t, "delete", p.Delete(t.Context(), request.Name, metav1.DeleteOptions{}), "")
	_, err = p.Get(t.Context(), request.Name, metav1.GetOptions{})
	wantReason(t, "get after delete", err, metav1.StatusReasonNotFound)
	if p.file(t, request).UID == got.UID {
		t.Error("a new object has the old UID")
	}

	request.Name, request.GenerateName = "", "csr-"
	if name := p.file(t, request).Name; !strings.HasPrefix(name, "csr-") || name == "csr-" {
		t.Errorf("generated %q", name)
	}
}

func (p party) refuse(t *testing.T) {
	for name, edit := range map[string]func(*object){
		"no name":              func(r *object) { r.Name = "" },
		"no PKCS #10":          func(r *object) { r.Spec.Request = []byte("please") },
		"no usages":            func(r *object) { r.Spec.Usages = nil },
		"599 seconds":          func(r *object) { r.Spec.ExpirationSeconds = new(int32(599)) },
		"signer without path":  func(r *object) { r.Spec.SignerName = "example.com" },
		"signer without dot":   func(r *object) { r.Spec.SignerName = "local/a" },
		"signer with two /":    func(r *object) { r.Spec.SignerName = "example.com/a/b" },
		"signer in upper case": func(r *object) { r.Spec.SignerName = "example.com/A" },
	} {
		request := draft()
		edit(request)
		_, err := p.Create(t.Context(), request, metav1.CreateOptions{})
		wantReason(t, name, err, metav1.StatusReasonInvalid)
	}
}

func (p party) selectByField(t *testing.T) {
	other := draft()
	other.Spec.SignerName = "example.com/selected"
	p.file(t, other)
	for selector, want := range map[string]string{
		listwatch.ByName(other.Name): other.Name, "spec.signerName=example.com/selected": other.Name, listwatch.ByName(p.file(t, draft()).Name + "x"): "",
	} {
		list, got := testpki.Must(p.List(t.Context(), metav1.ListOptions{FieldSelector: selector})), ""
		for _, item := range list.Items {
			got += item.Name
		}
		if got != want || list.ResourceVersion == "" {
			t.Errorf("%s selects %q at version %q", selector, got, list.ResourceVersion)
		}
	}
	_, err := p.List(t.Context(), metav1.ListOptions{FieldSelector: "spec.username=admin"})
	wantReason(t, "another field", err, metav1.StatusReasonBadRequest)
}

func (p party) watch(t *testing.T) {
	request := p.file(t, draft())
	p.file(t, draft())
	testpki.Must(p.decide(t, request, certv1.CertificateDenied))
	wantReason(t, "delete", p.Delete(t.Context(), request.Name, metav1.DeleteOptions{}), "")

	watcher := testpki.Must(p.Watch(t.Context(), metav1.ListOptions{
		FieldSelector: listwatch.ByName(request.Name), ResourceVersion: request.ResourceVersion, TimeoutSeconds: new(int64(2)),
	}))
	defer watcher.Stop()
	p.file(t, draft())
	request.ResourceVersion = ""
	p.file(t, request)
	// It catches up, goes on, and ends at its time-out.
	for _, want := range []watch.EventType{watch.Modified, watch.Deleted, watch.Added, ""} {
		if got := next(t, watcher); got.Type != want || want != "" && got.Object.(*object).Name != request.Name {
			t.Fatalf("got %v, want %q", got, want)
		}
	}
}

func (p party) conditions(t *testing.T) {
	request := draft()
	request.Spec.SignerName = "example.com/nobody"
	stale := p.file(t, request)
	noted := testpki.Must(p.decide(t, stale, "Waiting"))
	denied := testpki.Must(p.decide(t, noted, certv1.CertificateDenied))
	_, err := p.decide(t, stale, certv1.CertificateApproved)
	wantReason(t, "a stale version", err, metav1.StatusReasonConflict)
	for name, kinds := range map[string][]certv1.RequestConditionType{
		"removed":  nil,
		"reversed": {certv1.CertificateApproved},
		"both":     {certv1.CertificateDenied, certv1.CertificateApproved},
		"twice":    {certv1.CertificateDenied, certv1.CertificateDenied},
	} {
		_, err := p.decide(t, denied, kinds...)
		wantReason(t, name, err, metav1.StatusReasonInvalid)
	}
}
