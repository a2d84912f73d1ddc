// Certrotor keeps a host's certificates valid through the Kubernetes
// CertificateSigningRequest API. Run "certrotor --help" for its commands.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/klog/v2"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the program at once.
	context.AfterFunc(ctx, stop)
	err := newRootCommand(klog.SetSlogLogger).ExecuteContext(ctx)
	if exit, ok := errors.AsType[exitCode](err); ok {
		os.Exit(int(exit))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "certrotor:", oneLine(err.Error()))
		os.Exit(1)
	}
}

// An exitCode ends the program without a further message.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }
