package main

import "github.com/spf13/cobra"

func newApproveCommand(*app) *cobra.Command { return &cobra.Command{Use: "approve", Hidden: true} }
