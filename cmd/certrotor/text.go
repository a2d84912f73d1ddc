package main

import (
	"strconv"
	"strings"
	"unicode"
)

// oneLine makes text from a user or the cluster safe to print: line breaks
// become semicolons, and whatever else could steer a terminal is escaped.
func oneLine(text string) string {
	var safe strings.Builder
	for _, r := range strings.TrimSpace(text) {
		switch {
		case r == '\n':
			safe.WriteString("; ")
		case unicode.IsPrint(r):
			safe.WriteRune(r)
		default:
			safe.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return safe.String()
}
