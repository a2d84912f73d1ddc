package fake

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
)

// SetConfigMap creates or replaces a ConfigMap, which every user of a [Server] may read.
func (c *Cluster) SetConfigMap(namespace, name string, data map[string]string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.configMapsIn(namespace).put(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Data: data})
}

// DeleteConfigMap removes a ConfigMap.
func (c *Cluster) DeleteConfigMap(namespace, name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.configMapsIn(namespace).delete(name)
}

// configMapsIn needs the lock.
func (c *Cluster) configMapsIn(namespace string) *table[*corev1.ConfigMap] {
	if c.configMaps[namespace] == nil {
		byName := func(m *corev1.ConfigMap) fields.Set { return fields.Set{"metadata.name": m.Name} }
		c.configMaps[namespace] = newTable(&c.mu, corev1.Resource("configmaps"), byName, func() *corev1.ConfigMap { return new(corev1.ConfigMap) })
	}
	return c.configMaps[namespace]
}

type configMapClient struct {
	cluster         *Cluster
	user, namespace string
}

func (c configMapClient) Get(ctx context.Context, name string) (*corev1.ConfigMap, error) {
	return serve(ctx, c.cluster, Call{c.user, "get", "configmaps"}, func() (*corev1.ConfigMap, error) { return c.cluster.configMapsIn(c.namespace).get(name) })
}

func (c configMapClient) List(ctx context.Context, options metav1.ListOptions) (*corev1.ConfigMapList, error) {
	return serve(ctx, c.cluster, Call{c.user, "list", "configmaps"}, func() (*corev1.ConfigMapList, error) {
		items, meta, err := c.cluster.configMapsIn(c.namespace).list(options)
		return &corev1.ConfigMapList{ListMeta: meta, Items: values(items)}, err
	})
}

func (c configMapClient) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return serve(ctx, c.cluster, Call{c.user, "watch", "configmaps"}, func() (watch.Interface, error) { return c.cluster.configMapsIn(c.namespace).watch(ctx, options) })
}
