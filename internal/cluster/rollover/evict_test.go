package rollover

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// against returns a Rollover whose API server is mux.
func against(t *testing.T, mux *http.ServeMux) *Rollover {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		mux.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return &Rollover{conn: testpki.Must(kube.Connect(&rest.Config{Host: server.URL})), Timeout: 2 * time.Second}
}

func TestAPodThatDoesNotComeBackShutsTheLastGate(t *testing.T) {
	trustedAt := time.Now().Add(-time.Minute)
	newPod := func(name string, made time.Time, ready corev1.ConditionStatus) corev1.Pod {
		return corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: "default", Name: name, UID: types.UID(name), CreationTimestamp: metav1.NewTime(made),
				OwnerReferences: []metav1.OwnerReference{{Kind: "ReplicaSet", UID: "shop", Controller: new(true)}},
			},
			Spec: corev1.PodSpec{Volumes: []corev1.Volume{{VolumeSource: corev1.VolumeSource{
				ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"}},
			}}}},
			Status: corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}},
		}
	}
	var mu sync.Mutex
	pods := []corev1.Pod{newPod("shop-1", trustedAt.Add(-time.Hour), corev1.ConditionTrue), newPod("shop-2", trustedAt.Add(-time.Hour), corev1.ConditionTrue)}
	mux := http.NewServeMux()
	for _, path := range []string{"/api/v1/pods", "/api/v1/namespaces/default/pods"} {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			_ = json.NewEncoder(w).Encode(corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: pods})
		})
	}
	mux.HandleFunc("POST /api/v1/namespaces/default/pods/{name}/eviction", func(_ http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		pods[slices.IndexFunc(pods, func(p corev1.Pod) bool { return p.Name == r.PathValue("name") })] = newPod("shop-3", time.Now(), corev1.ConditionFalse)
	})
	stored := []byte(`{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "certrotor-rollover", "resourceVersion": "1"},
		"data": {"state": "{\"v\": 1, \"trustedAt\": \"` + trustedAt.Format(time.RFC3339) + `\"}"}}`)
	mux.HandleFunc("/api/v1/namespaces/kube-system/configmaps/certrotor-rollover", func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if r.Method == http.MethodPut {
			stored = testpki.Must(io.ReadAll(r.Body))
		}
		if !json.Valid(stored) {
			w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
		}
		_, _ = w.Write(stored)
	})
	var said strings.Builder
	newRun := func() *Rollover {
		r := against(t, mux)
		r.record, r.Say = testpki.Must(r.read(t.Context())), func(format string, values ...any) { _, _ = fmt.Fprintf(&said, format+"\n", values...) }
		return r
	}

	first := newRun()
	first.replaceAll(t.Context(), testpki.Must(first.oldPods(t.Context(), trustedAt)))
	mu.Lock()
	if pods[1].Name != "shop-2" {
		t.Error("the second pod was evicted too")
	}
	pods = pods[:1] // The next run has nothing left to evict.
	mu.Unlock()

	next := newRun()
	next.RestartPods, next.Timeout = true, 0
	if err := next.finish(t.Context()); !errors.Is(err, ErrShut) || !strings.Contains(said.String(), "the evicted pod default/shop-1: it is not replaced: 0 of 2 are ready") {
		t.Errorf("got %v after:\n%s", err, &said)
	}
	if err := newRun().awaitEvictions(t.Context()); err != nil {
		t.Errorf("without --restart-pods: %v", err)
	}

	mu.Lock()
	pods = []corev1.Pod{newPod("shop-3", time.Now(), corev1.ConditionTrue), newPod("shop-4", time.Now(), corev1.ConditionTrue)}
	mu.Unlock()
	if err := next.awaitEvictions(t.Context()); err != nil {
		t.Errorf("once the pods are ready: %v", err)
	}
}

func TestKubeProxyGetsItsTimeFromTheAPIServersLastChange(t *testing.T) {
	for age, isSteady := range map[time.Duration]bool{-time.Hour: false, 90 * time.Second: false, 3 * time.Minute: true} {
		mux := http.NewServeMux()
		mux.HandleFunc("GET /apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes", func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(metav1.PartialObjectMetadata{
				TypeMeta: metav1.TypeMeta{APIVersion: "meta.k8s.io/v1", Kind: "PartialObjectMetadata"},
				ObjectMeta: metav1.ObjectMeta{ManagedFields: []metav1.ManagedFieldsEntry{
					{Manager: "kubectl-label", Time: new(metav1.NewTime(time.Now().Add(-24 * time.Hour)))},
					{Manager: "kube-apiserver", Time: new(metav1.NewTime(time.Now().Add(-age)))},
				}},
			})
		})
		if err := against(t, mux).apiServersAreSteady(t.Context()); (err == nil) != isSteady {
			t.Errorf("%s after a change: %v", age, err)
		}
	}
	if err := against(t, http.NewServeMux()).apiServersAreSteady(t.Context()); err != nil {
		t.Errorf("with no EndpointSlice: %v", err)
	}
}
