package main

import (
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"
)

// An app is what all commands share. It is ready when a command runs.
type app struct {
	log *slog.Logger
	// logging is from the command line and the environment.
	logging logFlags
	handler switchedHandler
}

// newRootCommand passes the logger for client-go's own messages to setLibraryLog.
func newRootCommand(setLibraryLog func(*slog.Logger)) *cobra.Command {
	var a app
	root := &cobra.Command{
		Use:   "certrotor",
		Short: "Keep a host's certificates valid through the Kubernetes CSR API",
		Long: `certrotor keeps a host's certificates valid through the Kubernetes
CertificateSigningRequest API.

Every flag can also come from the environment: --cert-dir is CERTROTOR_CERT_DIR.
Put each value of a repeatable flag on a line of its own.`,
		Example:       "  certrotor demo",
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if err := flagsFromEnvironment(cmd.Flags()); err != nil {
				return err
			}
			trimLists(cmd.Flags())
			if err := checkPaths(cmd.Flags()); err != nil {
				return err
			}
			a.handler = newSwitchedHandler(cmd.ErrOrStderr())
			a.log = slog.New(a.handler)
			if err := a.setLogging(a.logging); err != nil {
				return err
			}
			setLibraryLog(slog.New(atDebugLevel{a.handler}))
			return checkRepeats(cmd.Flags(), a.log)
		},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	a.logging.register(root.PersistentFlags())
	root.AddCommand(
		newDemoCommand(&a),
		newAgentCommand(&a),
		newStatusCommand(),
		newRequestCommand(&a),
		newRenewCommand(),
		newFleetCommand(&a),
		newVersionCommand(),
		newTrustCommand(&a),
		newApproveCommand(&a),
		newHostsCommand(),
		newSimulateCommand(),
	)
	noticeRepeats(root)
	return root
}
