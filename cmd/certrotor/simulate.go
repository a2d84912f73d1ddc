package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/cmd/certrotor/internal/simulate"
	"github.com/certrotor/certrotor/jitter"
)

func newSimulateCommand() *cobra.Command {
	s, output := simulate.Scenario{Lifetime: 30 * simulate.Day}, ""
	formats := map[string]func(*simulate.Result) []byte{"text": (*simulate.Result).Text, "svg": (*simulate.Result).SVG, "json": (*simulate.Result).JSON}
	cmd := &cobra.Command{
		Use:   "simulate",
		Short: "Show what a fleet's rotations will ask of the API",
		Long: `Draw the signing requests per hour of nodes that join together, from the same
deadline and back-off code that rotates real certificates. It needs no cluster.

Times count from the join, whose own requests are left out. Write them as 30d,
1d12h or 90m.`,
		Example: `  # 6,000 nodes with 30-day certificates, all restarted on day 24
  certrotor simulate --nodes 6000 --lifetime 30d --restart-at 24d

  # Does a long outage make certificates expire?
  certrotor simulate --outage-at 26d --outage-for 5d

  # Watch the waves flatten, as a picture
  certrotor simulate --generations 8 -o svg >fleet.svg`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			format, known := formats[output]
			if !known {
				return fmt.Errorf("--output %q is unknown; use text, svg or json", output)
			}
			if cmd.Flags().Changed("outage-at") != cmd.Flags().Changed("outage-for") {
				return errors.New("an outage needs a start and a length, as in --outage-at 24d --outage-for 6h")
			}
			result, err := simulate.Run(s)
			if err != nil {
				return err
			}
			_, err = cmd.OutOrStdout().Write(format(result))
			return err
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.IntVar(&s.Nodes, "nodes", 6000, "`number` of nodes, with one certificate each")
	durationVar(flags, &s.Lifetime, "lifetime", s.Lifetime, "lifetime of a certificate")
	flags.Float64Var(&s.Window.Threshold, "threshold", jitter.DefaultWindow().Threshold, "`share` of the lifetime that is left at the middle of the rotation window")
	flags.Float64Var(&s.Window.Spread, "spread", jitter.DefaultWindow().Spread, "`share` of the lifetime from the window's middle to either end")
	flags.IntVar(&s.Generations, "generations", 1, "`number` of rotations of each node")
	durationVar(flags, &s.RestartAt, "restart-at", s.RestartAt, "restart every node this long after the join")
	durationVar(flags, &s.OutageAt, "outage-at", s.OutageAt, "take the API down this long after the join")
	durationVar(flags, &s.OutageFor, "outage-for", s.OutageFor, "length of the outage")
	flags.Uint64Var(&s.Seed, "seed", 1, "`number` that picks the fleet; the same seed gives the same output")
	flags.StringVarP(&output, "output", "o", "text", "`format`: text, svg or json")
	return cmd
}
