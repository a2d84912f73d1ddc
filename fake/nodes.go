package fake

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

func nodeResource() schema.GroupResource { return corev1.Resource("nodes") }

func nodeFields(node *corev1.Node) fields.Set { return fields.Set{"metadata.name": node.Name} }

// SetNode creates or replaces a Node.
func (c *Cluster) SetNode(node *corev1.Node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nodes.put(node.DeepCopy())
}

// SetAddresses creates or replaces a Node with these addresses: InternalIP for
// an IP, and Hostname for anything else.
func (c *Cluster) SetAddresses(name string, addresses ...string) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	for _, address := range addresses {
		kind := corev1.NodeHostName
		if _, err := netip.ParseAddr(address); err == nil {
			kind = corev1.NodeInternalIP
		}
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: kind, Address: address})
	}
	c.SetNode(node)
}

// DeleteNode removes a Node.
func (c *Cluster) DeleteNode(name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nodes.delete(name)
}

// A NodeClient has the signatures of the generated Node client.
type NodeClient struct {
	cluster *Cluster
	user    string
}

// Nodes returns a client that acts as an administrator.
func (c *Cluster) Nodes() *NodeClient { return &NodeClient{c, admin} }

func (c *NodeClient) call(verb string) Call {
	return Call{User: c.user, Verb: verb, Resource: nodeResource().Resource}
}

// Get reads a Node.
func (c *NodeClient) Get(ctx context.Context, name string, _ metav1.GetOptions) (*corev1.Node, error) {
	return serve(ctx, c.cluster, c.call("get"), func() (*corev1.Node, error) { return c.cluster.nodes.get(name) })
}

// List reads Nodes. It selects by metadata.name.
func (c *NodeClient) List(ctx context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	return serve(ctx, c.cluster, c.call("list"), func() (*corev1.NodeList, error) {
		items, meta, err := c.cluster.nodes.list(options)
		return &corev1.NodeList{ListMeta: meta, Items: values(items)}, err
	})
}

// Watch follows Nodes. It selects as List does.
func (c *NodeClient) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return serve(ctx, c.cluster, c.call("watch"), func() (watch.Interface, error) { return c.cluster.nodes.watch(ctx, options) })
}

// Patch changes a Node's annotations with a merge patch. It refuses any other patch.
func (c *NodeClient) Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, _ metav1.PatchOptions, subresources ...string) (*corev1.Node, error) {
	return serve(ctx, c.cluster, c.call("patch"), func() (*corev1.Node, error) {
		if kind != types.MergePatchType && kind != types.StrategicMergePatchType || len(subresources) > 0 {
			return nil, apierrors.NewBadRequest("the fake takes only a merge patch of the Node itself")
		}
		return c.cluster.nodes.annotate(name, patch)
	})
}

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
