package pemfile

import (
	"encoding/base64"
	"strings"
	"unicode"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const dashes = "-----"

// A block is one PEM block, with its label in upper case.
type block struct {
	label     string
	line      int
	der       []byte
	encrypted bool
}

// Text decodes UTF-8, or UTF-16 with a byte-order mark.
func Text(data []byte) (string, error) {
	text, _, err := transform.Bytes(textunicode.BOMOverride(textunicode.UTF8.NewDecoder()), data)
	return string(text), err
}

// split returns the blocks in text and the lines outside them. A marker may
// stand anywhere in a line, as happens when files without a final newline are joined.
func split(text string) (blocks []block, outside []string, err error) {
	var open *block
	var body strings.Builder
	number := 0
	for line := range strings.Lines(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)) {
		number++
		for line != "" {
			before, verb, label, after := cutMarker(line)
			line = after
			switch {
			case open != nil:
				body.WriteString(before)
			case isBrokenMarker(before):
				return nil, nil, lineError(number, "a BEGIN or END line is damaged or cut short")
			case strings.TrimSpace(before) != "":
				outside = append(outside, strings.TrimSpace(before))
			}
			switch {
			case verb == "":
			case verb == "BEGIN" && open == nil:
				open = &block{label: label, line: number}
				body.Reset()
			case open == nil:
				return nil, nil, lineError(number, "an END line has no BEGIN line")
			case verb == "BEGIN" || label != open.label:
				return nil, nil, unended(open)
			default:
				if err := open.decode(body.String()); err != nil {
					return nil, nil, err
				}
				blocks, open = append(blocks, *open), nil
			}
		}
	}
	if open != nil {
		return nil, nil, unended(open)
	}
	return blocks, outside, nil
}

func unended(b *block) error {
	return lineError(b.line, "the block has no matching END line: it is damaged or cut short")
}

// cutMarker splits line around its first "-----BEGIN LABEL-----" or "-----END LABEL-----".
func cutMarker(line string) (before, verb, label, after string) {
	for from := 0; ; from++ {
		i := strings.Index(line[from:], dashes)
		if i < 0 {
			return line, "", "", ""
		}
		from += i
		inner, rest, closed := strings.Cut(line[from+len(dashes):], dashes)
		if !closed {
			return line, "", "", ""
		}
		// The test for a dash keeps a ruler of dashes from being read over and over.
		if strings.HasPrefix(inner, "-") {
			continue
		}
		words := strings.Fields(strings.ToUpper(inner))
		if len(words) > 1 && (words[0] == "BEGIN" || words[0] == "END") && isLabel(words[1:]) {
			return line[:from], words[0], strings.Join(words[1:], " "), rest
		}
	}
}

// isLabel tells a PEM label from a heading such as "----- Begin of our CAs -----".
func isLabel(words []string) bool {
	switch words[len(words)-1] {
	case "CERTIFICATE", "KEY", "PARAMETERS", "REQUEST", "CRL", "PKCS7", "PKCS12", "CMS":
		return true
	}
	return false
}

// isBrokenMarker reports whether text outside any block is what is left of a
// marker: one with other dashes, or the start of one at the end of a cut file.
func isBrokenMarker(text string) bool {
	text = strings.ToUpper(strings.TrimLeft(text, " \t\ufeff"))
	if text != "" && strings.HasPrefix(dashes+"BEGIN ", text) {
		return true
	}
	words := strings.TrimLeftFunc(text, func(r rune) bool { return unicode.Is(unicode.Dash, r) })
	if strings.HasPrefix(text, dashes+"BEGIN ") && !strings.HasSuffix(text, "\n") {
		return true
	}
	words = strings.TrimFunc(words, func(r rune) bool { return unicode.Is(unicode.Dash, r) || unicode.IsSpace(r) })
	label, isBegin := strings.CutPrefix(words, "BEGIN ")
	return isBegin && (strings.HasPrefix("CERTIFICATE", label) || strings.HasSuffix(label, "PRIVATE KEY"))
}

func (b *block) decode(body string) (err error) {
	if b.label == "ENCRYPTED PRIVATE KEY" || strings.Contains(strings.ToUpper(body), "PROC-TYPE:") {
		b.encrypted = true
		return nil
	}
	b.der, err = base64.StdEncoding.DecodeString(strings.Join(strings.Fields(body), ""))
	if err != nil {
		return lineError(b.line, "the block is damaged: it is not valid base64")
	}
	return nil
}
