package node_test

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/node"
)

// Status has moved since the last release, which hides it from apidiff, so the compiler checks what a release promised of it.
var (
	_ func(func() node.Status) prometheus.Collector = metrics.Node
	_ func(*node.Node) node.Status                  = (*node.Node).Status

	_ = node.Status{WatchErr: error(nil), KubeconfigErr: error(nil)} == node.Status{}
)
