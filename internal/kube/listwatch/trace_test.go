package listwatch_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

type stream = listwatch.Stream[*corev1.Node, *corev1.NodeList]

// A trace is the API of a cluster with the Node "a". It records calls and events in one line.
type trace struct {
	*fake.Cluster
	t           *testing.T
	mu          sync.Mutex
	words       []string
	showCurrent bool
	// lists and watches stand in for the next calls.
	lists   []func(metav1.ListOptions) (*corev1.NodeList, error)
	watches []func(context.Context) (watch.Interface, error)
}

func inTrace(t *testing.T, test func(*trace)) {
	synctest.Test(t, func(t *testing.T) {
		tr := &trace{Cluster: fake.New(fake.Config{}), t: t}
		tr.SetAddresses("a")
		test(tr)
	})
}

func (tr *trace) note(word string) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.words = append(tr.words, word)
}

// after returns what was noted since the last call, once d has passed.
func (tr *trace) after(d time.Duration) string {
	time.Sleep(d)
	synctest.Wait()
	tr.mu.Lock()
	defer tr.mu.Unlock()
	line := strings.Join(tr.words, " ")
	tr.words = nil
	return line
}

func (tr *trace) want(d time.Duration, want string) {
	tr.t.Helper()
	if got := tr.after(d); got != want {
		tr.t.Fatalf("got %q, want %q", got, want)
	}
}

func (tr *trace) List(ctx context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	tr.note("LIST")
	if len(tr.lists) == 0 {
		return tr.Nodes().List(ctx, options)
	}
	next := tr.lists[0]
	tr.lists = tr.lists[1:]
	return next(options)
}

func (tr *trace) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	tr.note("WATCH")
	if len(tr.watches) == 0 {
		return tr.Nodes().Watch(ctx, options)
	}
	next := tr.watches[0]
	tr.watches = tr.watches[1:]
	return next(ctx)
}

// follow notes a list as [ and ], an object as +NAME or -NAME, and an error as !.
func (tr *trace) follow(s stream) {
	s.API = tr
	testrun.Start(tr.t, func(ctx context.Context) error {
		for event, err := range s.Events(ctx) {
			switch word := [...]string{"[", "]", "+", "-", "current", "interrupted"}[event.Kind]; {
			case err != nil:
				tr.note("!")
			case event.Object != nil:
				tr.note(word + event.Object.Name)
			case event.Kind < listwatch.Current || tr.showCurrent:
				tr.note(word)
			}
		}
		return nil
	})
}
