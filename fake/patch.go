package fake

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// annotate applies a merge patch of annotations, which may name the resourceVersion that it is for.
func (t *table[T]) annotate(name string, patch []byte) (T, error) {
	stored, err := t.get(name)
	if err != nil {
		return stored, err
	}
	var changes struct {
		Metadata struct {
			ResourceVersion string
			Annotations     map[string]*string
		}
	}
	decoder := json.NewDecoder(bytes.NewReader(patch))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&changes); err != nil {
		return stored, apierrors.NewBadRequest("the fake patches only annotations: " + err.Error())
	}
	if version := changes.Metadata.ResourceVersion; version != "" && version != stored.GetResourceVersion() {
		return stored, apierrors.NewConflict(t.resource, name, errors.New("the object has been modified"))
	}
	annotations := map[string]string{}
	maps.Copy(annotations, stored.GetAnnotations())
	for key, value := range changes.Metadata.Annotations {
		if value == nil {
			delete(annotations, key)
		} else {
			annotations[key] = *value
		}
	}
	if !maps.Equal(annotations, stored.GetAnnotations()) {
		stored.SetAnnotations(annotations)
		t.put(stored)
	}
	return stored, nil
}
