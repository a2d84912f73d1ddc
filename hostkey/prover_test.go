package hostkey_test

import (
	"context"
	"crypto"
	"crypto/x509/pkix"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func proverFor(key crypto.Signer) hostkey.Prover {
	return hostkey.Prover{Key: key, Cluster: func(context.Context) (string, error) { return clusterID, nil }}
}

// obtain asks for a minute, as a process that starts with this pending key would.
func obtain(pendingKey crypto.Signer, client csr.Client) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	request := testpki.Must(csr.New(pendingKey, csr.Spec{SignerName: certv1.KubeAPIServerClientKubeletSignerName},
		csr.Template{Subject: pkix.Name{CommonName: "system:node:worker-1", Organization: []string{"system:nodes"}}}))
	_, err := request.Obtain(ctx, client, nil)
	return err
}

func TestAProofCostsNoRequestAndARestartResumes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls []string
		cluster := fake.New(fake.Config{Fault: func(call fake.Call) error { calls = append(calls, call.Verb); return nil }})
		pendingKey, client, started := testpki.NewKey(), proverFor(testpki.NewKey()).Wrap(cluster.CSRs()), time.Now()
		if err := obtain(pendingKey, client); !errors.Is(err, context.DeadlineExceeded) || strings.Join(calls, " ") != "create watch" {
			t.Fatalf("%v after %v", err, calls)
		}
		time.Sleep(time.Hour)
		time.AfterFunc(time.Second, func() { _ = cluster.Approve(cluster.Requests()[0].Name) })
		if err := obtain(pendingKey, client); err != nil || len(cluster.Requests()) != 1 {
			t.Fatalf("%v with %d requests", err, len(cluster.Requests()))
		}
		if proof, err := hostkey.Verify(cluster.Requests()[0]); err != nil || !proof.Time.Equal(started) || proof.Cluster != clusterID {
			t.Errorf("the proof is %+v, %v", proof, err)
		}
	})
}

func TestAPendingRequestFromBeforeThisKeyIsGivenUp(t *testing.T) {
	for name, earlier := range map[string]func(csr.Client) csr.Client{
		"no key":      func(client csr.Client) csr.Client { return client },
		"another key": proverFor(testpki.NewKey()).Wrap,
	} {
		synctest.Test(t, func(t *testing.T) {
			cluster, pendingKey := fake.New(fake.Config{}), testpki.NewKey()
			_ = obtain(pendingKey, earlier(cluster.CSRs()))
			client := proverFor(testpki.NewKey()).Wrap(cluster.CSRs())
			if refusal, ok := errors.AsType[*csr.Error](obtain(pendingKey, client)); !ok || refusal.Outcome != csr.Foreign {
				t.Errorf("%s: got %v", name, refusal)
			}
			_ = cluster.Approve(cluster.Requests()[0].Name)
			if err := obtain(pendingKey, client); err != nil {
				t.Errorf("%s: a certificate that was issued is lost: %v", name, err)
			}
		})
	}
}

func TestNothingIsFiledWithoutAProof(t *testing.T) {
	cluster, key := fake.New(fake.Config{}), testpki.NewKey()
	for want, prover := range map[string]hostkey.Prover{
		"needs a Key": {},
		"refused":     {Key: key, Cluster: func(context.Context) (string, error) { return "", errors.New("refused") }},
		"not the UID": {Key: key, Cluster: func(context.Context) (string, error) { return "a\ntime 0", nil }},
	} {
		if err := obtain(key, prover.Wrap(cluster.CSRs())); err == nil || !strings.Contains(err.Error(), want) || len(cluster.Requests()) > 0 {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestClusterIDComesFromAKubeconfig(t *testing.T) {
	config := testpki.Must(clientcmd.Load([]byte(`
clusters:
- {name: plain, cluster: {}}
- {name: ours, cluster: {extensions: [{name: certrotor.io/cluster, extension: {uid: abc}}]}}`)))
	if plain, ours := hostkey.ClusterID(config.Clusters["plain"]), hostkey.ClusterID(config.Clusters["ours"]); plain != "" || ours != "abc" {
		t.Errorf("got %q and %q", plain, ours)
	}
}
