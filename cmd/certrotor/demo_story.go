package main

import (
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/wallclock"
)

const (
	demoNode     = "demo-node"
	demoLifetime = 15 * time.Second
)

// A story plays the cluster's part in the demo, and watches the agent from outside.
type story struct {
	out                   io.Writer
	start                 time.Time
	cluster               *fake.Cluster
	server                *fake.Server
	dir, addr, kubeconfig string
	// served is the certificate of the latest handshake that verified.
	served *x509.Certificate
}

func (s *story) tell(ctx context.Context) error {
	for i, chapter := range []struct {
		title string
		play  task
	}{
		{"Bootstrap: an empty folder, a token, and a Node without addresses", s.bootstrap},
		{"The first serving certificate", s.firstCertificate},
		{"The addresses change", s.addressChange},
		{"A timed rotation, between 70% and 90% of the lifetime", s.rotation},
		{"The cluster's CA rolls over", s.rollover},
	} {
		_, _ = fmt.Fprintf(s.out, "%d. %s\n", i+1, chapter.title)
		if err := chapter.play(ctx); err != nil {
			return fmt.Errorf("the demo stopped: %w", err)
		}
		_, _ = fmt.Fprintln(s.out)
	}
	_, err := fmt.Fprintf(s.out, "6 certificates took %d requests. For a real cluster, see: certrotor agent --help\n", len(s.cluster.Requests()))
	return err
}

func (s *story) say(who, what string) {
	_, _ = fmt.Fprintf(s.out, "  %5.2fs  %-9s  %s\n", time.Since(s.start).Seconds(), who, what)
}

func (s *story) bootstrap(ctx context.Context) error {
	if err := s.approveNext(ctx); err != nil {
		return err
	}
	if err := await(ctx, func() error { return s.readOwnNode(ctx) }); err != nil {
		return err
	}
	s.say("handshake", "the new kubeconfig's client certificate reads the Node from the API")
	return s.expectRefusal("localhost")
}

func (s *story) firstCertificate(ctx context.Context) error {
	if err := s.gain(ctx, "localhost"); err != nil {
		return err
	}
	return s.expectRefusal("127.0.0.1")
}

func (s *story) addressChange(ctx context.Context) error {
	s.cluster.Configure(fake.Config{Lifetime: demoLifetime})
	s.say("cluster", fmt.Sprint("signs for ", demoLifetime, " from now on"))
	return s.gain(ctx, "localhost", "127.0.0.1")
}

func (s *story) rotation(ctx context.Context) error {
	old, handshakes := s.served, 0
	for ; s.served.Equal(old); handshakes++ {
		if request := s.undecided(); request != nil {
			used := time.Since(old.NotBefore).Seconds() / old.NotAfter.Sub(old.NotBefore).Seconds()
			s.say("agent", fmt.Sprintf("finds the certificate due at %.0f%% of its lifetime", 100*used))
			if err := s.approveNext(ctx); err != nil {
				return err
			}
		}
		if err := s.handshake("localhost"); err != nil {
			return err
		}
		wallclock.Sleep(ctx, 20*time.Millisecond)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	s.say("handshake", fmt.Sprintf("localhost verifies with serial %.8s; none of %d handshakes failed on the way", s.served.SerialNumber.Text(16), handshakes))
	return nil
}

// gain gives the Node these addresses, of which the last is new.
func (s *story) gain(ctx context.Context, addresses ...string) error {
	added := addresses[len(addresses)-1]
	s.say("cluster", "the Node gains "+added)
	s.cluster.SetAddresses(demoNode, addresses...)
	if err := s.approveNext(ctx); err != nil {
		return err
	}
	if err := await(ctx, func() error { return s.handshake(added) }); err != nil {
		return err
	}
	for _, host := range addresses {
		if err := s.handshake(host); err != nil {
			return err
		}
		s.say("handshake", fmt.Sprintf("%s verifies with serial %.8s", host, s.served.SerialNumber.Text(16)))
	}
	return nil
}
