package agent

import "github.com/certrotor/certrotor/node"

func (n Node) validateFleet() error { return nil }

func (n Node) openFleet(*Agent, *parts, *node.Node) error { return nil }
