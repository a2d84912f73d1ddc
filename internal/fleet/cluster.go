package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A nodeClient gets only the Nodes' metadata: the rest is most of their size.
type nodeClient = *kube.Resource[*metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList]

func connect(config *rest.Config) (*kube.Conn, nodeClient, error) {
	conn, err := kube.Connect(config)
	if err != nil {
		return nil, nil, err
	}
	nodes, err := kube.NodeMetadata().On(conn, "")
	return conn, nodes, err
}

func annotate(ctx context.Context, nodes nodeClient, name, key, value string) error {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	patch, _ := json.Marshal(map[string]map[string]map[string]string{"metadata": {"annotations": {key: value}}})
	_, err := nodes.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// A View is an operator's picture of the selected Nodes. It is safe for concurrent use.
type View struct {
	conn     *kube.Conn
	api      nodeClient
	selector string

	mu    sync.Mutex
	nodes map[string]Node
	err   error
	// requests and probes are by node name.
	requests map[string][]Request
	probes   map[string]probeResult
}

// NewView takes a label selector, which may be empty. It sends nothing.
func NewView(config *rest.Config, selector string) (*View, error) {
	if _, err := labels.Parse(selector); err != nil {
		return nil, fmt.Errorf("the selector: %w", err)
	}
	conn, api, err := connect(config)
	return &View{conn: conn, api: api, selector: selector, err: errors.New("the Nodes have not been listed yet")}, err
}

// Follow keeps the Nodes current until ctx ends. After each list and each
// failure it calls goOn, and returns if that is false.
func (v *View) Follow(ctx context.Context, goOn func() bool) {
	stream := listwatch.Stream[*metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList]{API: v.api, LabelSelector: v.selector}
	var filling map[string]Node
	for event, err := range stream.Events(ctx) {
		v.mu.Lock()
		switch {
		case err != nil:
			v.err = fmt.Errorf("read the Nodes: %w", err)
		case event.Kind == listwatch.Listing:
			filling = map[string]Node{}
		case event.Kind == listwatch.Listed:
			v.nodes, v.err = filling, nil
		case event.Kind == listwatch.Put:
			filling[event.Object.Name] = readNode(event.Object)
		case event.Kind == listwatch.Deleted:
			delete(filling, event.Object.Name)
		}
		v.mu.Unlock()
		if err != nil || event.Kind == listwatch.Listed {
			more := goOn()
			if !more {
				return
			}
		}
	}
}

// Nodes returns the last that were read, in no order, and why they may be out of date.
// They have what [View.ReadRequests] and [View.Probe] found last.
func (v *View) Nodes() ([]Node, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	nodes, now := make([]Node, 0, len(v.nodes)), time.Now()
	for name, n := range v.nodes {
		if probed, found := v.probes[name]; found && n.Report == nil {
			n.Probed = probed.certificate
			if probed.err != nil {
				n.NoReport += ", and the probe failed: " + printable(probed.err.Error())
			}
		}
		n.Requests = slices.DeleteFunc(slices.Clone(v.requests[name]), func(r Request) bool { return !n.awaits(r, now) })
		nodes = append(nodes, n)
	}
	return nodes, v.err
}

// Err says why the Nodes may be out of date.
func (v *View) Err() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.err
}

// node returns the zero Node for one that is not there.
func (v *View) node(name string) Node {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.nodes[name]
}
