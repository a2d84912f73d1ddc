package trust_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// A doc is a JSON object.
type doc = map[string]any

// A cluster is as much of an API server as this package uses. It needs no socket, so it works under synctest.
type cluster struct {
	mu sync.Mutex
	// events is every change so far. A resourceVersion is a count of them.
	events  []event
	grown   latest.Value[int]
	patches int
	// intercept, if set, sees each request first, and returns a status code to refuse it with, or 0.
	intercept func(*http.Request) int
}

type event struct {
	path   string
	Type   string          `json:"type"`
	Object json.RawMessage `json:"object"`
}

func (c *cluster) config() (*rest.Config, error) {
	return &rest.Config{Host: "http://127.0.0.1:1", Transport: c}, nil
}

func (c *cluster) setIntercept(intercept func(*http.Request) int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.intercept = intercept
}

func (c *cluster) writes() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.patches
}

// get returns nil if there is no such object.
func (c *cluster) get(at string) doc {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.current(at)
}

func (c *cluster) put(at string, object doc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.record("MODIFIED", at, object)
}

func (c *cluster) remove(at string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.record("DELETED", at, c.current(at))
}

func (c *cluster) current(at string) (object doc) {
	for _, e := range slices.Backward(c.events) {
		if e.path == at {
			if e.Type != "DELETED" {
				testpki.Must(0, json.Unmarshal(e.Object, &object))
			}
			break
		}
	}
	return object
}

func (c *cluster) record(change, at string, object doc) {
	object["apiVersion"], object["kind"] = typeAt(path.Dir(at))
	object["metadata"] = doc{"name": path.Base(at), "resourceVersion": strconv.Itoa(len(c.events) + 1)}
	c.events = append(c.events, event{at, change, testpki.Must(json.Marshal(object))})
	c.grown.Store(new(len(c.events)))
}

func typeAt(collection string) (version, kind string) {
	version = "v1"
	if grouped, ok := strings.CutPrefix(collection, "/apis/"); ok {
		version = path.Dir(grouped)
	}
	kinds := strings.Fields("ConfigMap Secret ClusterTrustBundle MutatingWebhookConfiguration ValidatingWebhookConfiguration CustomResourceDefinition APIService")
	if i := slices.IndexFunc(kinds, func(kind string) bool { return strings.EqualFold(kind+"s", path.Base(collection)) }); i >= 0 {
		kind = kinds[i]
	}
	return version, kind
}

func (c *cluster) RoundTrip(request *http.Request) (*http.Response, error) {
	c.mu.Lock()
	intercept := c.intercept
	c.mu.Unlock()
	if intercept != nil {
		if code := intercept(request); code != 0 {
			return refusal(code), nil
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	query, object := request.URL.Query(), c.current(request.URL.Path)
	switch {
	case query.Has("watch"):
		return c.watch(request), nil
	case query.Has("fieldSelector"):
		return c.list(request), nil
	case object == nil:
		return refusal(http.StatusNotFound), nil
	case request.Method == http.MethodPatch:
		return c.patch(request, object), nil
	}
	return answer(http.StatusOK, object), nil
}

func (e event) selectedBy(request *http.Request) bool {
	field, value, _ := strings.Cut(request.URL.Query().Get("fieldSelector"), "=")
	return path.Dir(e.path) == request.URL.Path && bytes.Contains(e.Object, fmt.Appendf(nil, "%q:%q", path.Ext(field)[1:], value))
}

func (c *cluster) list(request *http.Request) *http.Response {
	items, seen := []json.RawMessage{}, map[string]bool{}
	for _, e := range slices.Backward(c.events) {
		if !seen[e.path] && e.Type != "DELETED" && e.selectedBy(request) {
			items = append(items, e.Object)
		}
		seen[e.path] = true
	}
	version, kind := typeAt(request.URL.Path)
	return answer(http.StatusOK, doc{"apiVersion": version, "kind": kind + "List", "metadata": doc{"resourceVersion": strconv.Itoa(len(c.events))}, "items": items})
}

func (c *cluster) watch(request *http.Request) *http.Response {
	body, out := io.Pipe()
	next := testpki.Must(strconv.Atoi(request.URL.Query().Get("resourceVersion")))
	timeout := time.After(testpki.Must(time.ParseDuration(request.URL.Query().Get("timeoutSeconds") + "s")))
	go func() {
		defer func() { _ = out.Close() }()
		for {
			c.mu.Lock()
			grown, events := c.grown.Changed(), c.events[next:]
			c.mu.Unlock()
			for _, e := range events {
				if next++; e.selectedBy(request) && json.NewEncoder(out).Encode(e) != nil {
					return
				}
			}
			select {
			case <-grown:
			case <-timeout:
				return
			case <-request.Context().Done():
				return
			}
		}
	}()
	response := answer(http.StatusOK, nil)
	response.Body = body
	return response
}

func (c *cluster) patch(request *http.Request, object doc) *http.Response {
	var steps []struct{ Path, Value string }
	testpki.Must(0, json.NewDecoder(request.Body).Decode(&steps))
	version := field(object, "/metadata")["resourceVersion"]
	for _, step := range steps {
		field(object, path.Dir(step.Path))[path.Base(step.Path)] = step.Value
	}
	if field(object, "/metadata")["resourceVersion"] != version {
		return refusal(http.StatusConflict)
	}
	c.patches++
	c.record("MODIFIED", request.URL.Path, object)
	return answer(http.StatusOK, object)
}

// field returns the object at a JSON pointer.
func field(node any, pointer string) doc {
	for _, step := range strings.Split(pointer, "/")[1:] {
		if index, err := strconv.Atoi(step); err == nil {
			node = node.([]any)[index]
		} else {
			node = node.(doc)[step]
		}
	}
	return node.(doc)
}

func refusal(code int) *http.Response {
	return answer(code, doc{"apiVersion": "v1", "kind": "Status", "status": metav1.StatusFailure, "code": code, "message": http.StatusText(code)})
}

func answer(code int, body doc) *http.Response {
	return &http.Response{
		StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}},
		Body: io.NopCloser(bytes.NewReader(testpki.Must(json.Marshal(body)))),
	}
}

func (*cluster) CloseIdleConnections() {}
