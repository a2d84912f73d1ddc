package hosts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

const tokenSecret = "host-token"

// Kubeconfig returns the credential that all hosts share. It trusts the CAs
// that the operator does, and names the operator's server unless given another.
func Kubeconfig(ctx context.Context, conn *kube.Conn, operator *rest.Config, server string) ([]byte, error) {
	secret, err := awaitToken(ctx, conn)
	if err != nil {
		return nil, err
	}
	system, err := get(ctx, conn, kube.Namespaces(), "", metav1.NamespaceSystem)
	if err != nil {
		return nil, err
	}
	operator = rest.CopyConfig(operator)
	if err := rest.LoadTLSFiles(operator); err != nil {
		return nil, err
	}
	id := &runtime.Unknown{Raw: fmt.Appendf(nil, `{"uid":%q}`, system.UID)}
	cluster := &clientcmdapi.Cluster{
		Server: cmp.Or(server, operator.Host), CertificateAuthorityData: operator.CAData,
		Extensions: map[string]runtime.Object{hostkey.ClusterExtension: id},
	}
	if server == "" {
		cluster.TLSServerName = operator.ServerName
	}
	if operator.Insecure {
		cluster.CertificateAuthorityData = secret.Data[corev1.ServiceAccountRootCAKey]
	}
	return kubeconfig.Encode(cluster, &clientcmdapi.AuthInfo{Token: string(secret.Data[corev1.ServiceAccountTokenKey])})
}

// awaitToken allows for a Secret that was applied a moment ago.
func awaitToken(ctx context.Context, conn *kube.Conn) (secret *corev1.Secret, err error) {
	empty := errors.New("it is empty")
	loop := retry.Loop{Backoff: jitter.Backoff{Min: 200 * time.Millisecond, Max: time.Second}, Tries: 28, If: func(err error) bool { return errors.Is(err, empty) }}
	err = loop.Do(ctx, func() (err error) {
		if secret, err = get(ctx, conn, kube.Secrets(), pin.Namespace, tokenSecret); err == nil && len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 {
			return empty
		}
		return err
	})
	if errors.Is(err, empty) {
		return nil, fmt.Errorf("got no token from the Secret %s/%s; check that kube-controller-manager runs its token controller: %w", pin.Namespace, tokenSecret, err)
	}
	return secret, withAdvice(err)
}
