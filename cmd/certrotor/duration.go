package main

import (
	"time"

	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/simulate"
)

// durationVar is for every duration flag, so that all take the same units.
func durationVar(flags *pflag.FlagSet, target *time.Duration, name string, initial time.Duration, usage string) {
	*target = initial
	flags.Var((*longDuration)(target), name, usage)
}

// A longDuration is a duration flag that takes days.
type longDuration time.Duration

func (*longDuration) Type() string { return "duration" }

func (t *longDuration) String() string {
	if *t == 0 {
		return "" // The help then shows no default.
	}
	return simulate.FormatDuration(time.Duration(*t))
}

func (t *longDuration) Set(text string) error {
	d, err := simulate.ParseDuration(text)
	*t = longDuration(d)
	return err
}
