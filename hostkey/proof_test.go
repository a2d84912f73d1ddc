package hostkey_test

import (
	"bytes"
	"context"
	"crypto"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// The inputs of the test vector, whose signature ssh-keygen made.
const (
	clusterID   = "6f1c2a9e-0b7d-4c35-9a48-d2e5f7081b3c"
	timestamp   = "2030-01-02T03:04:05Z"
	requestName = "certrotor-worker-1"
)

func vectorKey() crypto.Signer { return ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)) }

func requestWith(text []byte) *certv1.CertificateSigningRequest {
	return &certv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{Name: requestName}, Spec: certv1.CertificateSigningRequestSpec{
		SignerName: certv1.KubeAPIServerClientKubeletSignerName, Usages: []certv1.KeyUsage{certv1.UsageClientAuth}, Request: text,
	}}
}

func vector() (text []byte, pkcs10, proof *pem.Block) {
	text = testpki.Must(os.ReadFile("testdata/vector.pem"))
	pkcs10, rest := pem.Decode(text)
	proof, _ = pem.Decode(rest)
	return text, pkcs10, proof
}

func vectorMessage() string {
	_, pkcs10, _ := vector()
	return fmt.Sprintf("certrotor host proof 1\ncluster %s\ntime %s\nsigner kubernetes.io/kube-apiserver-client-kubelet\nrequest %x\nname %s\n",
		clusterID, timestamp, sha256.Sum256(pkcs10.Bytes), requestName)
}

// signedBy returns the vector's request with a proof by key.
func signedBy(key crypto.Signer) []byte {
	_, pkcs10, _ := vector()
	prover := proverFor(key)
	prover.Now = func() time.Time {
		return testpki.Must(time.Parse(time.RFC3339, timestamp)).In(time.FixedZone("", 3600))
	}
	client := prover.Wrap(fake.New(fake.Config{}).CSRs())
	return testpki.Must(client.Create(context.Background(), requestWith(pem.EncodeToMemory(pkcs10)), metav1.CreateOptions{})).Spec.Request
}

// signedByOpenSSH is like signedBy, with ssh-keygen's signature.
func signedByOpenSSH(t *testing.T, keyFile, namespace string) []byte {
	_, pkcs10, proof := vector()
	signature, _ := pem.Decode([]byte(sshKeygen(t, vectorMessage(), "-Y", "sign", "-f", keyFile, "-n", namespace)))
	proof.Bytes = signature.Bytes
	return slices.Concat(pem.EncodeToMemory(pkcs10), pem.EncodeToMemory(proof))
}

func TestTheVector(t *testing.T) {
	want, _, _ := vector()
	if got := signedBy(vectorKey()); !bytes.Equal(got, want) {
		t.Errorf("got\n%s", got)
	}
	if page := string(testpki.Must(os.ReadFile("../docs/formats.md"))); !strings.Contains(page, string(want)) || !strings.Contains(page, vectorMessage()) {
		t.Error("docs/formats.md has another vector")
	}
	proof, err := hostkey.Verify(requestWith(want))
	if err != nil || proof.Cluster != clusterID || proof.Time.Format(time.RFC3339) != timestamp {
		t.Errorf("got %+v, %v", proof, err)
	}
}

func TestProofsAgreeWithOpenSSH(t *testing.T) {
	for _, kind := range keyKinds() {
		path := newSSHKey(t, kind)
		key := testpki.Must(hostkey.Load(path))
		// The wrapper hides the key's type, as a TPM's key does.
		_, rest := pem.Decode(signedBy(struct{ crypto.Signer }{key}))
		ours, _ := pem.Decode(rest)
		sshKeygen(t, vectorMessage(), "-Y", "verify", "-n", "certrotor-host-proof", "-I", "worker-1",
			"-f", write(t, []byte("worker-1 "+publicLine(key))), "-s", write(t, pem.EncodeToMemory(&pem.Block{Type: "SSH SIGNATURE", Bytes: ours.Bytes})))

		proof, err := hostkey.Verify(requestWith(signedByOpenSSH(t, path, "certrotor-host-proof")))
		if err != nil || string(ssh.MarshalAuthorizedKey(proof.Key)) != publicLine(key)+"\n" {
			t.Errorf("%s: OpenSSH's signature gives %+v, %v", kind, proof, err)
		}
	}
}

func TestAProofHoldsForItsOwnRequestAlone(t *testing.T) {
	text, pkcs10, proof := vector()
	replaced := func(old, with string) *certv1.CertificateSigningRequest {
		return requestWith(bytes.Replace(text, []byte(old), []byte(with), 1))
	}
	renamed, redirected := requestWith(text), requestWith(text)
	renamed.Name, redirected.Spec.SignerName = "copy", certv1.KubeAPIServerClientSignerName
	pkcs10.Bytes[len(pkcs10.Bytes)-1]++
	for name, test := range map[string]struct {
		request *certv1.CertificateSigningRequest
		want    string
	}{
		"another name":      {renamed, "not for this request"},
		"another signer":    {redirected, "not for this request"},
		"another PKCS #10":  {requestWith(slices.Concat(pem.EncodeToMemory(pkcs10), pem.EncodeToMemory(proof))), "not for this request"},
		"another cluster":   {replaced("Cluster: 6", "Cluster: 7"), "not for this request"},
		"another time":      {replaced("2030", "2031"), "not for this request"},
		"another version":   {replaced("Version: 1", "Version: 2"), "of version 1"},
		"another header":    {replaced("Time:", "Note: a\nTime:"), "canonical"},
		"two proofs":        {requestWith(slices.Concat(text, pem.EncodeToMemory(proof))), "canonical"},
		"a megabyte":        {requestWith(slices.Concat(text, bytes.Repeat([]byte("-"), 1<<20))), "4 KiB"},
		"another namespace": {requestWith(signedByOpenSSH(t, newSSHKey(t, "-t ed25519"), "git")), "namespace"},
		"a weak key":        {requestWith(signedByOpenSSH(t, newSSHKey(t, "-t rsa -b 1024"), "certrotor-host-proof")), "2048"},
	} {
		if _, err := hostkey.Verify(test.request); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
	if _, err := hostkey.Verify(requestWith(append(pem.EncodeToMemory(pkcs10), "\r\n"...))); !errors.Is(err, hostkey.ErrNoProof) {
		t.Errorf("without a proof: %v", err)
	}
}

// An Ed25519 signature has one form, so no other text passes as the vector's proof.
func FuzzVerify(f *testing.F) {
	text, pkcs10, proof := vector()
	f.Add(pem.EncodeToMemory(proof))
	f.Add(proof.Bytes)
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, tail := range [][]byte{data, pem.EncodeToMemory(&pem.Block{Type: proof.Type, Headers: proof.Headers, Bytes: data})} {
			input := slices.Concat(pem.EncodeToMemory(pkcs10), tail)
			if _, err := hostkey.Verify(requestWith(input)); (err == nil) != bytes.Equal(input, text) {
				t.Errorf("%v for\n%s", err, tail)
			}
		}
	})
}
