package listwatch_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

type listCall = func(metav1.ListOptions) (*corev1.NodeList, error)

// twoPages has the Node "page", and then "page2".
func twoPages(options metav1.ListOptions) (*corev1.NodeList, error) {
	list := &corev1.NodeList{Items: []corev1.Node{{ObjectMeta: metav1.ObjectMeta{Name: "page" + options.Continue}}}}
	list.ResourceVersion = "2"
	if options.Continue == "" && options.Limit > 0 {
		list.Continue = "2"
	}
	return list, nil
}

func failing(err error) listCall {
	return func(metav1.ListOptions) (*corev1.NodeList, error) { return nil, err }
}

func TestABusyServerDoesNotCostAListItsPages(t *testing.T) {
	inTrace(t, func(tr *trace) {
		busy := apierrors.NewTooManyRequests("", 40)
		tr.lists = []listCall{twoPages, failing(busy), failing(apierrors.NewServiceUnavailable("")), twoPages}
		tr.watches = append(tr.watches, func(context.Context) (watch.Interface, error) { return nil, busy })
		tr.follow(stream{})
		tr.want(39*time.Second, "LIST [ +page LIST")
		tr.want(2*time.Minute, "LIST LIST +page2 ] WATCH WATCH")
	})
}

func TestAPageThatCannotBeHadStartsTheListAgain(t *testing.T) {
	for want, failures := range map[string][]listCall{
		"LIST ":                           {failing(apierrors.NewResourceExpired(""))},
		strings.Repeat("LIST ", 6) + "! ": slices.Repeat([]listCall{failing(apierrors.NewTooManyRequests("", 1))}, 6),
	} {
		inTrace(t, func(tr *trace) {
			tr.lists = append([]listCall{twoPages}, failures...)
			tr.follow(stream{})
			tr.want(time.Minute, "LIST [ +page "+want+fromScratch)
		})
	}
}

func TestOnlyAnOpenWatchIsCurrent(t *testing.T) {
	inTrace(t, func(tr *trace) {
		tr.showCurrent = true
		tr.follow(stream{})
		tr.want(time.Minute, fromScratch+" current")
		tr.CloseWatches()
		tr.SetAddresses("b")
		tr.want(time.Minute, "interrupted WATCH +b current")
		tr.ExpireWatches()
		tr.want(0, "interrupted WATCH LIST [ +a +b ] WATCH current")
		tr.ExpireWatches()
		tr.want(time.Second, "interrupted")
	})
}

// recordedPages notes the largest page that it returned.
type recordedPages struct {
	*kube.Resource[*corev1.Node, *corev1.NodeList]
	largest, calls int
}

func (r *recordedPages) ListWithin(ctx context.Context, options metav1.ListOptions, maxBytes int) (*corev1.NodeList, int, error) {
	page, size, err := r.Resource.ListWithin(ctx, options, maxBytes)
	r.largest, r.calls = max(r.largest, page.Size()), r.calls+1
	return page, size, err
}

func TestPagesAreBoundedBySize(t *testing.T) {
	nodes, padding := make([]corev1.Node, 2000), strings.Repeat("a", 600_000)
	for i := range nodes {
		nodes[i].Name = fmt.Sprint(i)
		if 500 <= i && i < 520 {
			nodes[i].Spec.ProviderID = padding
		}
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		from, _ := strconv.Atoi(r.FormValue("continue"))
		to := min(len(nodes), from+testpki.Must(strconv.Atoi(r.FormValue("limit"))))
		page := corev1.NodeList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "NodeList"}, Items: nodes[from:to]}
		if to < len(nodes) {
			page.Continue = fmt.Sprint(to)
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(page)
	}))
	defer server.Close()
	api := &recordedPages{Resource: kube.Nodes().On(testpki.Must(kube.Connect(&rest.Config{Host: server.URL})), "")}
	seen := 0
	for event, err := range (stream{API: api}).Events(t.Context()) {
		if err != nil || event.Kind == listwatch.Listed {
			break
		}
		if event.Kind == listwatch.Put && event.Object.Name == fmt.Sprint(seen) {
			seen++
		}
	}
	if seen != len(nodes) || api.largest > 4<<20 || api.calls > 50 {
		t.Errorf("%d Nodes in %d calls, with a page of %d bytes", seen, api.calls, api.largest)
	}
}
