package kube_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// refusing returns a Conn to a server that answers with this code, and what the server sees.
func refusing(t *testing.T, code int) (*kube.Conn, <-chan string) {
	seen := make(chan string, 100)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen <- fmt.Sprint(r.Method, " ", r.URL, " ", r.Header.Get("Content-Type"))
		w.Header().Set("Retry-After", "7")
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(code)
		_, _ = fmt.Fprintf(w, `{"kind":"Status","apiVersion":"v1","status":"Failure","code":%d}`, code)
	}))
	t.Cleanup(server.Close)
	return testpki.Must(kube.Connect(&rest.Config{Host: server.URL})), seen
}

func TestEachCallIsOneRequestToItsPath(t *testing.T) {
	conn, seen := refusing(t, http.StatusServiceUnavailable)
	ctx, object := t.Context(), new(certv1.CertificateSigningRequest)
	requests, namespaced := testpki.Must(kube.CSRs().On(conn, "")), testpki.Must(kube.Nodes().On(conn, "ns"))
	_, _ = requests.Create(ctx, object, metav1.CreateOptions{})
	_, _ = requests.Watch(ctx, metav1.ListOptions{FieldSelector: "a=b", ResourceVersion: "5"})
	_, _ = requests.UpdateApproval(ctx, "a", object, metav1.UpdateOptions{})
	_, _ = requests.Update(ctx, &certv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{Name: "b"}}, metav1.UpdateOptions{})
	_ = requests.Delete(ctx, "b", metav1.DeleteOptions{})
	_, _ = namespaced.Get(ctx, "a", metav1.GetOptions{})
	_, _ = namespaced.List(ctx, metav1.ListOptions{Limit: 5})
	_, _ = namespaced.Patch(ctx, "a", types.MergePatchType, []byte("{}"), metav1.PatchOptions{FieldManager: "us"}, "status")

	const path, protobuf = "/apis/certificates.k8s.io/v1/certificatesigningrequests", "application/vnd.kubernetes.protobuf"
	for _, want := range []string{
		"POST " + path + " " + protobuf,
		"GET " + path + "?fieldSelector=a%3Db&resourceVersion=5&watch=true ",
		"PUT " + path + "/a/approval " + protobuf,
		"PUT " + path + "/b " + protobuf,
		"DELETE " + path + "/b " + protobuf,
		"GET /api/v1/namespaces/ns/nodes/a ",
		"GET /api/v1/namespaces/ns/nodes?limit=5 ",
		"PATCH /api/v1/namespaces/ns/nodes/a/status?fieldManager=us application/merge-patch+json",
	} {
		if len(seen) == 0 {
			t.Fatalf("not sent: %s", want)
		}
		if got := <-seen; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestRetryAfterReachesTheCaller(t *testing.T) {
	conn, _ := refusing(t, http.StatusTooManyRequests)
	nodes := testpki.Must(kube.Nodes().On(conn, ""))
	_, listErr := nodes.List(t.Context(), metav1.ListOptions{})
	_, watchErr := nodes.Watch(t.Context(), metav1.ListOptions{})
	for _, err := range []error{listErr, watchErr} {
		if got := listwatch.RetryAfter(err); got != 7*time.Second {
			t.Errorf("%v asks for %v", err, got)
		}
	}
}

func TestPingTakesARefusalForAnAnswer(t *testing.T) {
	for code, answers := range map[int]bool{http.StatusOK: true, http.StatusForbidden: true, http.StatusTooManyRequests: true, http.StatusBadGateway: false} {
		conn, seen := refusing(t, code)
		if err := conn.Ping(t.Context()); (err == nil) != answers || <-seen != "GET /version " {
			t.Errorf("%d gives %v", code, err)
		}
	}
}
