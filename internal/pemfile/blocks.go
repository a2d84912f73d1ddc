package pemfile

import (
	"encoding/base64"
	"regexp"
	"strings"
	"unicode"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	dashes = "-----"
	// encodedMarker is "-----BEGIN CERTIFI" in base64, as in a Secret's manifest.
	encodedMarker = "LS0tLS1CRUdJTiBDRVJUSUZJ"
)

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
		// A block that is commented out is left out on purpose.
		if remark := strings.TrimSpace(line); open == nil && strings.HasPrefix(remark, "#") {
			outside = append(outside, remark)
			continue
		}
		for line != "" {
			before, verb, label, after := cutMarker(line)
			line = after
			switch {
			case open != nil:
				body.WriteString(before)
			case isBrokenMarker(before) || hasStrayCertificate(before):
				return nil, nil, lineError(number, "a BEGIN or END line is missing, damaged or cut short")
			case strings.Contains(before, encodedMarker):
				return nil, nil, lineError(number, "this is PEM that was encoded in base64 once more; decode it with: base64 -d")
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

// marker matches a BEGIN or END line. The ends of the labels tell it from a heading such as "----- Begin of our CAs -----".
var marker = regexp.MustCompile(`(?i)-----\s*(BEGIN|END)\s+((?:[^-]*\s)?(?:CERTIFICATE(?:\s+CHAIN)?|KEY|PARAMETERS|REQUEST|CRL|PKCS7|PKCS12|CMS|SIGNED DATA))\s*-----`)

// cutMarker splits line around its first marker.
func cutMarker(line string) (before, verb, label, after string) {
	at := marker.FindStringSubmatchIndex(line)
	if at == nil {
		return line, "", "", ""
	}
	return line[:at[0]], strings.ToUpper(line[at[2]:at[3]]), strings.Join(strings.Fields(strings.ToUpper(line[at[4]:at[5]])), " "), line[at[1]:]
}

// isBrokenMarker reports whether text outside any block is what is left of a
// marker: one with other dashes, or the start of one at the end of a cut file.
func isBrokenMarker(text string) bool {
	text = strings.ToUpper(strings.TrimLeft(text, " \t\ufeff"))
	if text != "" && strings.HasPrefix(dashes+"BEGIN ", text) || strings.HasPrefix(text, dashes+"BEGIN ") && !strings.HasSuffix(text, "\n") {
		return true
	}
	label, isBegin := strings.CutPrefix(strings.TrimFunc(text, func(r rune) bool { return unicode.Is(unicode.Dash, r) || unicode.IsSpace(r) }), "BEGIN ")
	return isBegin && (strings.HasPrefix("CERTIFICATE", label) || strings.HasSuffix(label, "PRIVATE KEY"))
}

// hasStrayCertificate reports whether text outside any block has the start of a
// certificate in base64, which is two long sequences, one in the other, or of
// PKCS #7. It finds a block that has lost both of its markers.
func hasStrayCertificate(text string) bool {
	for word := range strings.FieldsSeq(text) {
		if len(word) < 12 || !strings.HasPrefix(word, "MI") {
			continue
		}
		der, err := base64.StdEncoding.DecodeString(word[:12])
		if err != nil || der[1] != 0x81 && der[1] != 0x82 {
			continue
		}
		if inner := der[2+der[1]-0x80:]; inner[0] == 0x30 && inner[1] > 0x80 || string(inner[:5]) == signedData[:5] {
			return true
		}
	}
	return false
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
