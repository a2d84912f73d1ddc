package main

import (
	"encoding/json"
	"io"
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

// printJSON prints a list as the one field of an object, which leaves room for more fields.
func printJSON[T any](out io.Writer, field string, list []T) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(map[string][]T{field: list})
}
