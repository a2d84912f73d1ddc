package agent

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/store/secret"
)

// freshSecrets connects for each call, so that a replaced token works.
type freshSecrets func() (secret.Client, error)

func withClient[R any](connect freshSecrets, call func(secret.Client) (R, error)) (none R, err error) {
	client, err := connect()
	if err != nil {
		return none, err
	}
	return call(client)
}

func (s freshSecrets) Get(ctx context.Context, name string, options metav1.GetOptions) (*corev1.Secret, error) {
	return withClient(s, func(c secret.Client) (*corev1.Secret, error) { return c.Get(ctx, name, options) })
}

func (s freshSecrets) List(ctx context.Context, options metav1.ListOptions) (*corev1.SecretList, error) {
	return withClient(s, func(c secret.Client) (*corev1.SecretList, error) { return c.List(ctx, options) })
}

func (s freshSecrets) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return withClient(s, func(c secret.Client) (watch.Interface, error) { return c.Watch(ctx, options) })
}

func (s freshSecrets) Create(ctx context.Context, object *corev1.Secret, options metav1.CreateOptions) (*corev1.Secret, error) {
	return withClient(s, func(c secret.Client) (*corev1.Secret, error) { return c.Create(ctx, object, options) })
}

func (s freshSecrets) Update(ctx context.Context, object *corev1.Secret, options metav1.UpdateOptions) (*corev1.Secret, error) {
	return withClient(s, func(c secret.Client) (*corev1.Secret, error) { return c.Update(ctx, object, options) })
}
