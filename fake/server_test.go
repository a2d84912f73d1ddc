package fake_test

import (
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// serveWithoutSockets returns a Config with a bootstrap token.
func serveWithoutSockets(t *testing.T, cluster *fake.Cluster) (*fake.Server, *rest.Config) {
	server := cluster.Serve(nil)
	t.Cleanup(server.Close)
	config := testpki.Must(clientcmd.RESTConfigFromKubeConfig(server.BootstrapKubeconfig()))
	config.Dial = server.Dial
	return server, config
}

func listRequests(t *testing.T, conn *kube.Conn) error {
	_, err := kube.CSRs().On(conn, "").List(t.Context(), metav1.ListOptions{})
	return err
}

func TestServerAuthenticatesEachRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := fake.New(fake.Config{Decide: fake.ApproveAll, Lifetime: time.Minute})
		server, config := serveWithoutSockets(t, cluster)
		withToken := testpki.Must(kube.Connect(config))
		pair := testpki.Must(newRequest().Obtain(t.Context(), kube.CSRs().On(withToken, ""), nil))
		config.CertData, config.KeyData = pemfile.EncodeCertificates(pair.Certificate...), testpki.Must(pemfile.EncodeKey(pair.PrivateKey))
		withBoth := testpki.Must(kube.Connect(config))

		server.RevokeTokens()
		if err := listRequests(t, withToken); !apierrors.IsUnauthorized(err) {
			t.Errorf("a revoked token gets %v", err)
		}
		if err := listRequests(t, withBoth); err != nil {
			t.Errorf("a valid certificate gets %v", err)
		}
		time.Sleep(time.Minute + time.Second)
		if err := listRequests(t, withBoth); !apierrors.IsUnauthorized(err) {
			t.Errorf("a certificate that expired on an open connection gets %v", err)
		}
	})
}

func TestServerPassesFaultsOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := fake.New(fake.Config{Fault: func(fake.Call) error { return apierrors.NewTooManyRequests("busy", 7) }})
		server, config := serveWithoutSockets(t, cluster)
		conn := testpki.Must(kube.Connect(config))
		if err := listRequests(t, conn); retry.After(err) != 7*time.Second {
			t.Errorf("a 429 arrives as %v", err)
		}
		cluster.Configure(fake.Config{Fault: func(fake.Call) error { return fake.ErrLostReply }})
		if err := listRequests(t, conn); err == nil || apierrors.ReasonForError(err) != metav1.StatusReasonUnknown {
			t.Errorf("a lost reply arrives as %v", err)
		}
		cluster.Configure(fake.Config{})
		server.Close()
		if listRequests(t, conn) == nil {
			t.Error("a closed server answers")
		}
	})
}
