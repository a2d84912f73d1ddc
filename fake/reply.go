package fake

import (
	"encoding/json"
	"errors"
	"net/http"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A reply writes the answer to one HTTP request as JSON, which every client accepts.
type reply struct {
	writer        http.ResponseWriter
	request       *http.Request
	version, kind string
}

func (r reply) typed(object runtime.Object) runtime.Object {
	kind := schema.FromAPIVersionAndKind(r.version, r.kind)
	if _, isStatus := object.(*metav1.Status); isStatus {
		kind = schema.FromAPIVersionAndKind("v1", "Status")
	} else if _, isList := object.(listwatch.List); isList {
		kind.Kind += "List"
	}
	object.GetObjectKind().SetGroupVersionKind(kind)
	return object
}

func (r reply) start(code int) *json.Encoder {
	r.writer.Header().Set("Content-Type", runtime.ContentTypeJSON)
	r.writer.WriteHeader(code)
	return json.NewEncoder(r.writer)
}

func (r reply) object(object runtime.Object, err error) error {
	if err == nil {
		_ = r.start(http.StatusOK).Encode(r.typed(object))
	}
	return err
}

// fail sends an API error as it is. Any other error breaks the exchange, as a network fault does.
func (r reply) fail(err error) {
	failure, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		panic(http.ErrAbortHandler)
	}
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
		r.writer.Header().Set("Retry-After", strconv.Itoa(seconds))
	}
	_ = r.start(int(failure.ErrStatus.Code)).Encode(r.typed(failure.ErrStatus.DeepCopy()))
}

func listOrWatch[L listwatch.List](r reply, api listwatch.API[L]) error {
	var options metav1.ListOptions
	if err := metav1.Convert_url_Values_To_v1_ListOptions(new(r.request.URL.Query()), &options, nil); err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	if !options.Watch {
		return r.object(api.List(r.request.Context(), options))
	}
	if options.SendInitialEvents != nil {
		return apierrors.NewBadRequest("streaming lists are off") // An informer then lists and watches.
	}
	watcher, err := api.Watch(r.request.Context(), options)
	if err != nil {
		return err
	}
	defer watcher.Stop()
	encoder, controller := r.start(http.StatusOK), http.NewResponseController(r.writer)
	_ = controller.Flush()
	for event := range watcher.ResultChan() {
		_ = encoder.Encode(metav1.WatchEvent{Type: string(event.Type), Object: runtime.RawExtension{Object: r.typed(event.Object)}})
		_ = controller.Flush()
	}
	return nil
}
