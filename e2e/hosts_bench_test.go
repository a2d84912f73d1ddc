//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certclient "k8s.io/client-go/kubernetes/typed/certificates/v1"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// BenchmarkHosts has every pinned host, each with a Node, ask for a client
// certificate with the shared credential while the approver runs.
func BenchmarkHosts(b *testing.B) {
	for _, size := range []int{600, 6000} {
		b.Run(fmt.Sprint("pins=", size), func(b *testing.B) { newHostsRig(b).benchmark(b, size) })
	}
}

func (r *hostsRig) benchmark(b *testing.B, size int) {
	const limitMiB = 80
	keys := map[string]crypto.Signer{}
	for i := range size {
		keys[approverBenchNode(i).Name] = testpki.NewKey()
	}
	r.forEachNode(size, func(node *corev1.Node) error {
		object := pin.New(node.Name, testpki.Must(ssh.NewPublicKey(keys[node.Name].Public())))
		testpki.Must(r.Admin.CoreV1().ConfigMaps(pin.Namespace).Create(b.Context(), object, metav1.CreateOptions{}))
		_, err := r.Admin.CoreV1().Nodes().Create(b.Context(), node, metav1.CreateOptions{})
		return err
	})
	id := r.Kubectl("get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}")
	shared := certclient.NewForConfigOrDie(r.as("system:serviceaccount:certrotor-hosts:host")).CertificateSigningRequests()
	replica := r.launchReady("--hosts")
	ready, verdicts := time.Now(), 0
	for b.Loop() {
		r.forEachNode(size, func(node *corev1.Node) error {
			prover := hostkey.Prover{Key: keys[node.Name], Cluster: func(context.Context) (string, error) { return id, nil }}
			_, err := prover.Wrap(shared).Create(b.Context(), clientRequest(node.Name), metav1.CreateOptions{})
			return err
		})
		for range size / 600 {
			verdicts += 600
			controlplane.Await(b, "approvals", func() bool { return strings.Count(replica.Log(), `"msg":"approved"`) >= verdicts })
		}
	}
	peakMiB := replica.MemoryMiB("VmHWM")
	reads, pages := r.readsSince(ready)
	replica.Terminate()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(1000*(replica.ProcessState.UserTime()+replica.ProcessState.SystemTime()).Seconds()/float64(verdicts), "cpu-ms/verdict")
	b.ReportMetric(peakMiB, "peak-RSS-MiB")
	b.ReportMetric(float64(reads), "reads")
	b.ReportMetric(float64(pages), "relisted-pages")
	if peakMiB >= limitMiB || reads > 0 {
		b.Errorf("the approver took %.1f MiB and made %d reads, want less than %d and none", peakMiB, reads, limitMiB)
	}
}

// readsSince counts the approver's reads of one host's request, pin or Node. The
// pages are of whole lists, which follow when an overloaded API server drops a watch.
func (r *hostsRig) readsSince(start time.Time) (reads, pages int) {
	for line := range bytes.Lines(testfiles.Read(r.Dir + "/audit.log")) {
		var event struct {
			Verb                     string
			User                     struct{ Username string }
			ObjectRef                struct{ Name string }
			RequestReceivedTimestamp time.Time
		}
		err := json.Unmarshal(line, &event)
		switch name := event.ObjectRef.Name; {
		case err != nil || event.User.Username != approverUser || event.RequestReceivedTimestamp.Before(start):
		case event.Verb != "get" && event.Verb != "list":
		case strings.HasPrefix(name, "csr-") || strings.HasPrefix(name, "worker-"):
			reads++
		case event.Verb == "list":
			pages++
		}
	}
	return reads, pages
}

func clientRequest(node string) *certv1.CertificateSigningRequest {
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}}
	der := testpki.Must(x509.CreateCertificateRequest(rand.Reader, template, testpki.NewKey()))
	return &certv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: "csr-" + strings.ToLower(rand.Text())},
		Spec: certv1.CertificateSigningRequestSpec{
			SignerName: clientSigner, Usages: []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageClientAuth},
			Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
		},
	}
}
