package node

import (
	"context"
	"crypto/tls"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

// passingFault is how long a failure must last before the router looks into it.
const passingFault = 5 * time.Second

// The router is the one goroutine that moves the node's link, and that writes
// the files which say where it leads.
type router struct {
	*Node
	// enrolled is the bootstrap that the link followed last.
	enrolled *kubeconfig.File
	// rejected is the client certificate that the API server refuses.
	rejected *tls.Certificate

	troubles             retry.Counter
	examineAt            <-chan time.Time
	adoption, publishing step
}

// A step is work that is tried again after a failure.
type step struct {
	retry.Counter
	retry.Fault
	again <-chan time.Time
}

func (s *step) finish(err error, onChange func()) {
	s.again = nil
	if err == nil {
		s.Reset()
	} else {
		s.again = time.After(s.Fail())
	}
	s.Set(err, onChange)
}

func (n *Node) keepRoute(ctx context.Context, filesChanged latest.Wakeup) {
	r := router{Node: n, troubles: retry.Counter{Backoff: jitter.Backoff{Min: passingFault, Max: jitter.APIBackoff().Max}}}
	r.removeLeftovers()
	for {
		last, enrolled, offered := ctx.Err() != nil, n.enrolment.file.Changed(), n.cas.offered.Changed()
		var clientChanged <-chan struct{}
		if n.client != nil {
			clientChanged = n.client.StatusChanged()
		}
		r.followEnrolment()
		r.adoptCAs(ctx)
		r.publishKubeconfig()
		if last {
			return
		}
		for idle := true; idle; {
			troubleChanged := n.link.trouble.Changed()
			r.followTrouble()
			idle = false
			select {
			case <-troubleChanged:
				idle = true
			case <-filesChanged:
				n.supersedeBootstrap()
				r.examine(ctx)
			case <-r.examineAt:
				r.examineAt = nil
				r.examine(ctx)
			case <-ctx.Done():
			case <-enrolled:
			case <-offered:
			case <-clientChanged:
			case <-r.adoption.again:
			case <-r.publishing.again:
			}
		}
	}
}

func (r *router) moveTo(next *route) {
	old := r.link.route.Load()
	if next.SameServer(old.File) && !r.config.NoClient {
		next.config = old.config // The connections stay.
	}
	if fmt.Sprint(next.LeftOut) != fmt.Sprint(old.LeftOut) {
		r.logLeftOut(next.File)
	}
	r.link.route.Store(next)
	r.updateStatus(func(*Status) {})
}

func (r *router) moveToFile(file *kubeconfig.File) {
	if next, err := r.routeTo(r.cas.applyTo(file)); err == nil {
		r.moveTo(next)
	}
}

// followEnrolment moves to the server that took a bootstrap request.
func (r *router) followEnrolment() {
	if file := r.enrolment.file.Load(); file != r.enrolled {
		r.enrolled = file
		r.moveToFile(file)
	}
	if used := r.enrolment.link.Load(); used != nil && !r.isBootstrapping() {
		used.CloseIdleConnections()
	}
}

func (r *router) followTrouble() {
	switch {
	case r.link.trouble.Load() == nil:
		r.troubles.Reset()
		r.examineAt = nil
		r.reject(nil, nil)
	case r.examineAt == nil:
		r.examineAt = time.After(r.troubles.Fail())
	}
}

func (r *router) reject(pair *tls.Certificate, cause error) {
	if r.rejected != pair {
		r.rejected = pair
		r.client.SetRejected(pair, cause)
	}
}
