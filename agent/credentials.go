package agent

import (
	"errors"
	"fmt"
	"net/http"
	"reflect"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/connpool"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/manager"
)

// Credentials reach a cluster. An entry without any uses the identity and the
// connection of the Node, or the pod's service account if there is no Node.
type Credentials interface {
	// RESTConfig is called again before requests, so that a replaced token works.
	// Entries whose Credentials are equal share one connection.
	RESTConfig() (*rest.Config, error)
}

// defaultCredentials hold the Node, so that an entry changes along with the node whose connection it shares.
type defaultCredentials struct{ node *Node }

func (c Config) defaultCredentials() Credentials {
	if c.Node == nil {
		return defaultCredentials{}
	}
	return defaultCredentials{new(*c.Node)}
}

func (defaultCredentials) RESTConfig() (*rest.Config, error) { return rest.InClusterConfig() }

// restConfig returns a config that sends through the Conn of connect.
func (a *Agent) restConfig(credentials Credentials) (*rest.Config, error) {
	conn, err := a.connect(credentials)
	if err != nil {
		return nil, err
	}
	return conn.RESTConfig(), nil
}

// connect returns a Conn that reads the credentials afresh. Equal Credentials share one.
func (a *Agent) connect(credentials Credentials) (*kube.Conn, error) {
	if shared, ok := credentials.(defaultCredentials); ok && shared.node != nil {
		return kube.Open(a.nodeConfig)
	}
	if !reflect.ValueOf(credentials).Comparable() {
		return kube.Open(credentials.RESTConfig)
	}
	if kept, ok := a.conns.Load(credentials); ok {
		conn := kept.(*kube.Conn)
		return conn, conn.Check()
	}
	conn, err := kube.Open(credentials.RESTConfig)
	if err != nil {
		return nil, err
	}
	kept, _ := a.conns.LoadOrStore(credentials, conn)
	return kept.(*kube.Conn), nil
}

// nodeConfig sends over the node's own connection.
func (a *Agent) nodeConfig() (*rest.Config, error) {
	host := a.node.Load()
	if host == nil {
		return nil, errors.New("the node is not running")
	}
	config := host.RESTConfig()
	if client := host.Client(); client != nil {
		config.Wrap(func(next http.RoundTripper) http.RoundTripper { return afterBootstrap(client, next) })
	}
	return config, nil
}

// afterBootstrap holds requests back while the node has no client certificate.
// They would be refused as anonymous, and each entry would then back off.
func afterBootstrap(client *manager.Manager, next http.RoundTripper) connpool.RoundTripFunc {
	return func(request *http.Request) (*http.Response, error) {
		if _, err := client.Wait(request.Context()); err != nil {
			return connpool.Fail(request, fmt.Errorf("the node has no client certificate: %w", err))
		}
		return next.RoundTrip(request)
	}
}
