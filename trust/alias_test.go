package trust_test

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/trust"
)

// These types have moved since the last release, which hides them from apidiff, so the compiler checks what a release promised of them.
var (
	_ func(func() trust.Status) prometheus.Collector = metrics.Trust
	_ func(*trust.Syncer) trust.Status               = (*trust.Syncer).Status
	_ func(*trust.Webhook) trust.Status              = (*trust.Webhook).Status

	_ = trust.Status{CAs: int(1), NotAfter: time.Time{}, Sources: []trust.EndpointStatus{}, Targets: []trust.EndpointStatus{}}
	_ = trust.EndpointStatus{Name: string(""), Err: error(nil), GoodAt: time.Time{}, Changes: uint64(1), Failures: uint64(1)} == trust.EndpointStatus{}
)
