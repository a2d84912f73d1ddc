package approver_test

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	clientfake "k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const admitted = "Approved HostKeyPinned"

// A hostScene also has pins and revocations.
type hostScene struct {
	*scene
	core *clientfake.Clientset
}

func (s *scene) withHosts() hostScene {
	core := clientfake.NewSimpleClientset(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "kube-system", UID: types.UID(s.ID())}})
	// A server ends a watch at its timeout. The clientset does not, and would pass for a dead connection.
	core.PrependWatchReactor("*", func(action clienttesting.Action) (bool, watch.Interface, error) {
		watcher, err := core.Tracker().Watch(action.GetResource(), action.GetNamespace())
		if err == nil {
			time.AfterFunc(time.Duration(*action.(clienttesting.WatchActionImpl).ListOptions.TimeoutSeconds)*time.Second, watcher.Stop)
		}
		return true, watcher, err
	})
	s.config.Hosts = &approver.Hosts{
		Pins: core.CoreV1().ConfigMaps(approver.HostsNamespace), Revocations: core.CoreV1().Secrets(approver.HostsNamespace),
		Namespaces: core.CoreV1().Namespaces(),
	}
	return hostScene{s, core}
}

func public(key crypto.Signer) ssh.PublicKey { return testpki.Must(ssh.NewPublicKey(key.Public())) }

func fingerprint(key crypto.Signer) string { return ssh.FingerprintSHA256(public(key)) }

func (s hostScene) putPin(object *corev1.ConfigMap) {
	pins := s.core.CoreV1().ConfigMaps(pin.Namespace)
	if _, err := pins.Update(s.t.Context(), object, metav1.UpdateOptions{}); err != nil {
		testpki.Must(pins.Create(s.t.Context(), object, metav1.CreateOptions{}))
	}
}

func (s hostScene) pin(node string, key crypto.Signer) { s.putPin(pin.New(node, public(key))) }

// pinOf returns the zero Pin if there is none.
func (s hostScene) pinOf(node string) pin.Pin {
	pass(0)
	object, err := s.core.CoreV1().ConfigMaps(pin.Namespace).Get(s.t.Context(), node, metav1.GetOptions{})
	if err != nil {
		return pin.Pin{}
	}
	return pin.Read(object)
}

func (s hostScene) revoke(node string, key crypto.Signer) {
	value := pin.Revocation{Fingerprints: []string{fingerprint(key)}}.Encode()
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: pin.RevocationsName}, Data: map[string][]byte{node: value}}
	testpki.Must(s.core.CoreV1().Secrets(pin.Namespace).Create(s.t.Context(), secret, metav1.CreateOptions{}))
}

// A hostDraft is a request for a client certificate. It has no proof without a host key.
type hostDraft struct {
	*draft
	hostKey crypto.Signer
	cluster string
	skew    time.Duration
}

// newHostDraft is what an honest host asks for with the shared credential.
func (s hostScene) newHostDraft(node string, key crypto.Signer) *hostDraft {
	d := &hostDraft{draft: newDraft(node), hostKey: key, cluster: s.ID()}
	d.user, d.groups = "system:serviceaccount:certrotor-hosts:host", nil
	d.object.Name, d.object.GenerateName = "csr-"+rand.Text(), ""
	d.object.Spec.SignerName = certv1.KubeAPIServerClientKubeletSignerName
	d.object.Spec.Usages = []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageClientAuth}
	return d
}

func (d *hostDraft) asNode(node string) {
	d.user, d.groups = "system:node:"+node, []string{"system:nodes"}
}

func (d *hostDraft) withToken() {
	d.user, d.groups = "system:bootstrap:abcdef", []string{"system:bootstrappers"}
}

func (s hostScene) file(d *hostDraft) (name string) {
	if d.hostKey == nil {
		return d.file(s.Cluster)
	}
	d.object.Spec.Request = encodeRequest(testpki.Must(x509.CreateCertificateRequest(rand.Reader, &d.CertificateRequest, d.key)))
	prover := hostkey.Prover{
		Key: d.hostKey, Now: func() time.Time { return time.Now().Add(d.skew) },
		Cluster: func(context.Context) (string, error) { return d.cluster, nil },
	}
	return testpki.Must(prover.Wrap(s.CSRsAs(d.user, d.groups...)).Create(s.t.Context(), &d.object, metav1.CreateOptions{})).Name
}

func (s hostScene) enrol(node string, key crypto.Signer) (name string) {
	return s.file(s.newHostDraft(node, key))
}

// wantOutcome is like want, but also takes "Waiting REASON", which a request shows after ten seconds.
func (s *scene) wantOutcome(name, want string) {
	s.t.Helper()
	pass(11 * time.Second)
	if all := s.allConditions(name); len(all) != 1 || string(all[0].Type)+" "+all[0].Reason != want {
		s.t.Errorf("the request has %+v, want %s", all, want)
	}
}
