package node

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/kube"
)

// withProof returns l's client for a client certificate's request.
func (n *Node) withProof(l *link) csr.Client {
	if n.config.HostKey == nil {
		return l.requests
	}
	cluster := func(ctx context.Context) (string, error) { return n.clusterID(ctx, l) }
	return hostkey.Prover{Key: n.config.HostKey, Now: n.clock.Now, Cluster: cluster}.Wrap(l.requests)
}

// clusterID asks the API server only if the kubeconfig has no ID, or if the approver has refused the last one.
func (n *Node) clusterID(ctx context.Context, l *link) (string, error) {
	id := hostkey.ClusterID(l.route.Load().Cluster)
	if learned := n.enrolment.clusterID.Load(); learned != nil {
		id = *learned
	}
	denial, denied := errors.AsType[*csr.Error](n.client.Status().Err)
	if id != "" && (!denied || denial.Reason != hostkey.WrongCluster) {
		return id, nil
	}
	namespaces, err := kube.Namespaces().On(l.conn, "")
	if err != nil {
		return "", err
	}
	system, err := namespaces.Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	n.enrolment.clusterID.Store(new(string(system.UID)))
	return string(system.UID), nil
}

// notableSkew is well above the rounding of a Date header and the time of a reply.
const notableSkew = time.Minute

// A serverClock is the host's clock, or the API server's while the two disagree.
type serverClock struct{ correction atomic.Pointer[clockReading] }

// A clockReading ages by the monotonic clock, so it stays right when the host's clock is set.
type clockReading struct{ date, taken time.Time }

func (c *serverClock) observe(response *http.Response) {
	date, err := http.ParseTime(response.Header.Get("Date"))
	switch {
	case err != nil:
	case time.Since(date).Abs() < notableSkew:
		c.correction.Store(nil)
	case c.Since(date).Abs() >= notableSkew:
		c.correction.Store(&clockReading{date, time.Now()})
	}
}

func (c *serverClock) Now() time.Time {
	if reading := c.correction.Load(); reading != nil {
		return reading.date.Add(time.Since(reading.taken))
	}
	return time.Now()
}

func (c *serverClock) Since(t time.Time) time.Duration { return c.Now().Sub(t) }
