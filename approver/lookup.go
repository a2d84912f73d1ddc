package approver

import (
	"context"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/names"
)

const (
	maxLookups    = 256
	lookupTimeout = 5 * time.Second
)

// lookups admits one request of a node at a time, so that no node can take
// every place with names that resolve slowly.
type lookups struct {
	queue   []*request
	nodes   map[string]bool
	running int
}

// add leaves r idle if its node has a lookup already; the end of that one wakes it.
func (q *lookups) add(r *request) {
	if !q.nodes[r.node] {
		q.nodes[r.node] = true
		r.phase = busy
		q.queue = append(q.queue, r)
	}
}

func (l *loop) needsLookup(r *request) bool {
	return l.config.Resolver != nil && slices.ContainsFunc(r.addresses, func(a names.Address) bool { return a.DNS != "" })
}

func (l *loop) startLookups(ctx context.Context) {
	for q := &l.lookups; q.running < maxLookups && len(q.queue) > 0; q.running++ {
		r := shift(&q.queue)
		l.helpers.Go(func() {
			answers := resolve(ctx, l.config.Resolver, r.addresses)
			l.post(ctx, func() {
				q.running--
				delete(q.nodes, r.node)
				if r.phase != gone {
					r.answers = answers
					l.backlog.enqueue(r)
				}
				l.backlog.wake(r.node)
			})
		})
	}
}

// resolve looks up the DNS names, as far as the first that fails.
func resolve(ctx context.Context, resolver Resolver, addresses []names.Address) (answers []answer) {
	for _, address := range addresses {
		if address.DNS == "" {
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
		ips, err := resolver.LookupNetIP(ctx, "ip", address.DNS)
		cancel()
		answers = append(answers, answer{address.DNS, ips, err})
		if err != nil {
			break
		}
	}
	return answers
}
