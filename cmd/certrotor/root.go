package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// An app is what all commands share. It is ready when a command runs.
type app struct {
	log *slog.Logger
}

// newRootCommand passes the logger for client-go's own messages to setLibraryLog.
func newRootCommand(setLibraryLog func(*slog.Logger)) *cobra.Command {
	var a app
	var logging logFlags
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
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) (err error) {
			if err := flagsFromEnvironment(cmd.Flags()); err != nil {
				return err
			}
			if a.log, err = logging.logger(cmd.ErrOrStderr()); err != nil {
				return err
			}
			setLibraryLog(slog.New(atDebugLevel{a.log.Handler()}))
			return nil
		},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	logging.register(root.PersistentFlags())
	root.AddCommand(
		newDemoCommand(&a),
		newAgentCommand(&a),
		newStatusCommand(),
		newRequestCommand(&a),
		newRenewCommand(),
		newVersionCommand(),
		newTrustCommand(&a),
		newApproveCommand(&a),
		newSimulateCommand(),
	)
	return root
}

// flagsFromEnvironment fills the flags that the command line left alone.
func flagsFromEnvironment(flags *pflag.FlagSet) error {
	var problems []error
	flags.VisitAll(func(flag *pflag.Flag) {
		variable := "CERTROTOR_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		text := os.Getenv(variable)
		if flag.Changed || text == "" || flag.Name == "help" || flag.Name == "version" {
			return
		}
		values := []string{text}
		if _, repeatable := flag.Value.(pflag.SliceValue); repeatable {
			values = strings.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' })
		}
		for _, value := range values {
			if err := flags.Set(flag.Name, value); err != nil {
				problems = append(problems, fmt.Errorf("%s in the environment: %w", variable, err))
			}
		}
	})
	return errors.Join(problems...)
}
