package rollover

import (
	"context"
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

// A shop is a cluster with a rollover's record, and two old pods of one owner. It deletes an evicted pod, and makes no new one.
type shop struct {
	t   *testing.T
	mux *http.ServeMux
	// answer gives the HTTP status of an eviction. Only 429 keeps the pod.
	answer func() int
	said   strings.Builder

	mu     sync.Mutex
	pods   []corev1.Pod
	record []byte
}

func newShop(t *testing.T, answer func() int) *shop {
	s := &shop{t: t, mux: http.NewServeMux(), answer: answer}
	s.addReadyPod("shop-1", time.Now().Add(-time.Hour))
	s.addReadyPod("shop-2", time.Now().Add(-time.Hour))
	s.record = testpki.Must(json.Marshal(corev1.ConfigMap{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"}, ObjectMeta: metav1.ObjectMeta{Name: "certrotor-rollover", ResourceVersion: "1"},
		Data: map[string]string{"state": string(testpki.Must(json.Marshal(record{Version: recordVersion, TrustedAt: time.Now().Add(-time.Minute)})))},
	}))
	handle := func(pattern string, handler http.HandlerFunc) {
		s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			s.mu.Lock()
			defer s.mu.Unlock()
			handler(w, r)
		})
	}
	for _, path := range []string{"/api/v1/pods", "/api/v1/namespaces/default/pods"} {
		handle("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: s.pods})
		})
	}
	handle("POST /api/v1/namespaces/default/pods/{name}/eviction", func(w http.ResponseWriter, r *http.Request) {
		status := s.answer()
		if w.WriteHeader(status); status != http.StatusTooManyRequests {
			s.pods = slices.DeleteFunc(s.pods, func(p corev1.Pod) bool { return p.Name == r.PathValue("name") })
		}
	})
	handle("/api/v1/namespaces/kube-system/configmaps/certrotor-rollover", func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut {
			s.record = testpki.Must(io.ReadAll(r.Body))
		}
		if !json.Valid(s.record) {
			w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
		}
		_, _ = w.Write(s.record)
	})
	return s
}

func (s *shop) addReadyPod(name string, made time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pods = append(s.pods, corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "default", Name: name, UID: types.UID(name), CreationTimestamp: metav1.NewTime(made),
			OwnerReferences: []metav1.OwnerReference{{Kind: "ReplicaSet", UID: "shop", Controller: new(true)}},
		},
		Spec: corev1.PodSpec{Volumes: []corev1.Volume{{VolumeSource: corev1.VolumeSource{
			ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"}},
		}}}},
		Status: corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}},
	})
}

// newRun knows of earlier ones only by the record.
func (s *shop) newRun() *Rollover {
	r := against(s.t, s.mux)
	r.record, r.RestartPods = testpki.Must(r.read(s.t.Context())), true
	r.Say = func(format string, values ...any) { _, _ = fmt.Fprintf(&s.said, format+"\n", values...) }
	return r
}

// evictAll returns how many old pods are left.
func (s *shop) evictAll(ctx context.Context) int {
	r := s.newRun()
	r.replaceAll(ctx, testpki.Must(r.oldPods(ctx, r.record.TrustedAt)))
	return len(testpki.Must(r.oldPods(s.t.Context(), r.record.TrustedAt)))
}

func TestAPodThatDoesNotComeBackSparesItsSiblingsAndShutsTheLastGate(t *testing.T) {
	for name, answer := range map[string]func(interrupt func()) int{
		"evicted":            func(func()) int { return http.StatusCreated },
		"the answer is lost": func(func()) int { return http.StatusGatewayTimeout },
		"interrupted":        func(interrupt func()) int { interrupt(); return http.StatusCreated },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			s := newShop(t, func() int { return answer(interrupt) })
			if first, second := s.evictAll(ctx), s.evictAll(t.Context()); first != 1 || second != 1 {
				t.Fatalf("two runs left %d and %d pods:\n%s", first, second, &s.said)
			}

			s.mu.Lock()
			s.pods = nil
			s.mu.Unlock()
			s.addReadyPod("shop-3", time.Now())
			r := s.newRun()
			r.Timeout = 0
			if err := r.finish(t.Context()); !errors.Is(err, ErrShut) || !strings.Contains(s.said.String(), "shut:\n  the evicted pod default/shop-1: it is not replaced: 1 of 2 are ready") {
				t.Errorf("got %v after:\n%s", err, &s.said)
			}
			if r.RestartPods = false; r.awaitEvictions(t.Context()) != nil {
				t.Error("the gate is shut without --restart-pods")
			}

			s.addReadyPod("shop-4", time.Now())
			if err := s.newRun().awaitEvictions(t.Context()); err != nil || len(s.newRun().record.Evictions) != 0 {
				t.Errorf("once the pods are ready: %v, and the record has %v", err, s.newRun().record.Evictions)
			}
		})
	}
}

func TestAPodThatItsBudgetKeepsShutsNoGate(t *testing.T) {
	t.Parallel()
	s := newShop(t, func() int { return http.StatusTooManyRequests })
	if left, err := s.evictAll(t.Context()), s.newRun().awaitEvictions(t.Context()); left != 2 || err != nil || !strings.Contains(s.said.String(), "disruption budget") {
		t.Errorf("%d pods are left, and the gate says %v, after:\n%s", left, err, &s.said)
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
