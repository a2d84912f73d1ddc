package listwatch_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

const fromScratch = "LIST [ +a ] WATCH"

func TestListsOnceAndThenOnlyRenewsTheWatch(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.follow(stream{})
		tr.want(0, fromScratch)
		tr.SetAddresses("b")
		_ = tr.DeleteNode("b")
		tr.want(time.Minute, "+b -b")
		tr.CloseWatches()
		tr.SetAddresses("c")
		tr.want(0, "WATCH +c")
		if got := tr.after(time.Hour); strings.Contains(got, "LIST") || strings.Count(got, "WATCH") < 5 || strings.Count(got, "WATCH") > 12 {
			tr.t.Errorf("an idle hour has: %s", got)
		}
		tr.ExpireWatches()
		if got := tr.after(5 * time.Second); !strings.HasSuffix(got, "LIST [ +a +c ] WATCH") || strings.Contains(got, "!") {
			tr.t.Errorf("after a 410: %s", got)
		}
	})
}

func TestPagesMakeOneList(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.lists = append(tr.lists, twoPages, twoPages)
		tr.follow(stream{})
		tr.want(0, "LIST [ +page LIST +page2 ] WATCH")
	})
}

func TestErrorsAreYieldedAndBackedOff(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.Configure(fake.Config{Fault: func(fake.Call) error { return errors.New("refused") }})
		tr.follow(stream{})
		if got := strings.Count(tr.after(10*time.Minute), "LIST !"); got < 25 || got > 38 {
			tr.t.Errorf("%d tries in ten minutes", got)
		}
		tr.Configure(fake.Config{})
		tr.want(30*time.Second, fromScratch)
	})
}

func TestRetryAfterIsHonouredUpToTenMinutes(t *testing.T) {
	for seconds, want := range map[int]time.Duration{90: 90 * time.Second, 1e6: 10 * time.Minute} {
		inTrace(t, func(tr *trace) {
			tr.lists = append(tr.lists, func(metav1.ListOptions) (*corev1.NodeList, error) {
				return nil, apierrors.NewTooManyRequests("", seconds)
			})
			tr.follow(stream{})
			tr.want(want-time.Second, "LIST !")
			tr.want(31*time.Second, fromScratch)
		})
	}
}

func TestSilenceIsAnError(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.watches = append(tr.watches,
			func(ctx context.Context) (watch.Interface, error) { <-ctx.Done(); return nil, ctx.Err() },
			func(context.Context) (watch.Interface, error) { return watch.NewFake(), nil })
		tr.follow(stream{After: "2"})
		tr.want(32*time.Second, "WATCH ! "+fromScratch)
		if got := tr.after(11 * time.Minute); !strings.HasPrefix(got, "! "+fromScratch) {
			tr.t.Errorf("after a silent watch: %s", got)
		}
	})
}

// That is how client-go reports a connection that breaks.
func TestWatchesThatEndAtOnceLeadToANewList(t *testing.T) {
	inTrace(t, func(tr *trace) {
		empty := func(context.Context) (watch.Interface, error) { return watch.NewEmptyWatch(), nil }
		tr.watches = append(tr.watches, empty, empty)
		tr.follow(stream{After: "1000"})
		tr.want(time.Second, "WATCH WATCH")
		tr.want(2*time.Second, fromScratch)
	})
}

func TestShortWatchesThatBringNewsCostNoList(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.follow(stream{})
		tr.want(0, fromScratch)
		for _, name := range []string{"b", "c", "d"} {
			tr.SetAddresses(name)
			tr.want(time.Second, "+"+name)
			tr.CloseWatches()
			tr.want(0, "WATCH")
		}
	})
}

func TestOneYieldsEachStateOfItsObjectAlone(t *testing.T) {
	inTrace(t, func(tr *trace) {
		// The first list ignores the selector, as client-go's fake clientset does.
		tr.lists = append(tr.lists, func(metav1.ListOptions) (*corev1.NodeList, error) {
			return tr.Nodes().List(tr.t.Context(), metav1.ListOptions{})
		})
		testrun.Start(tr.t, func(ctx context.Context) error {
			for node, err := range (stream{API: tr, FieldSelector: listwatch.ByName("b")}).One(ctx) {
				if err != nil {
					return err
				}
				tr.note(map[bool]string{true: "absent", false: "present"}[node == nil])
			}
			return nil
		})
		tr.want(0, "LIST absent WATCH")
		tr.SetAddresses("b")
		tr.want(time.Minute, "present")
		tr.ExpireWatches()
		tr.want(0, "WATCH LIST present WATCH")
		_ = tr.DeleteNode("b")
		tr.want(0, "absent")
	})
}

func refusedWith(err error) func(context.Context) (watch.Interface, error) {
	return func(context.Context) (watch.Interface, error) { return nil, err }
}

func TestARefusedWatchCostsNoList(t *testing.T) {
	for _, busy := range []error{apierrors.NewTooManyRequests("", 1), apierrors.NewServiceUnavailable("")} {
		inTrace(t, func(tr *trace) {
			tr.showCurrent, tr.watches = true, append(tr.watches, refusedWith(busy), refusedWith(busy))
			tr.follow(stream{Resume: true})
			tr.want(0, fromScratch+" !")
			tr.SetAddresses("b")
			tr.want(time.Minute, "WATCH ! WATCH +b current")
		})
	}
}

// A gateway answers 503 while its server is restored from a backup.
func TestA503AfterAnOpenWatchLeadsToANewList(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.follow(stream{Resume: true})
		tr.want(time.Minute, fromScratch)
		tr.watches = append(tr.watches, refusedWith(apierrors.NewServiceUnavailable("")))
		tr.CloseWatches()
		tr.want(time.Minute, "WATCH ! "+fromScratch)
	})
}

func TestOneRepeatsItsStateOnceARefusedWatchOpens(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.watches = append(tr.watches, refusedWith(apierrors.NewTooManyRequests("", 1)))
		testrun.Start(tr.t, func(ctx context.Context) error {
			for node, err := range (stream{API: tr, FieldSelector: listwatch.ByName("a")}).One(ctx) {
				if err != nil {
					tr.note("!")
				} else {
					tr.note(node.Name)
				}
			}
			return nil
		})
		tr.want(time.Minute, "LIST a WATCH ! WATCH a")
	})
}
