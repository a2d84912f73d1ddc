package pemfile

import "strings"

// The object identifier that a PKCS #7 file with certificates starts with.
const signedData = "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07"

// decodeText returns data as text, or says that it is none.
func decodeText(data []byte) (string, error) {
	// A long ASN.1 sequence starts with a byte that no text has after "0".
	if len(data) > 1 && data[0] == 0x30 && data[1] >= 0x80 {
		return "", foreign(formatError("it is in DER, not PEM; convert a certificate with: openssl x509 -inform DER -in FILE, " +
			"a key with openssl pkey, and an archive with openssl pkcs12 or pkcs7"))
	}
	text, err := Text(data)
	// The last two are a marker's dashes in UTF-8 or in the other byte order, read as UTF-16.
	if err != nil || strings.Contains(text, "\x00") || strings.Contains(text, "\u2d2d\u2d2d") || strings.Contains(text, "\u2d00\u2d00") {
		return "", formatError("not PEM text: all or a part of it is binary, in another encoding, or was never written; save it as PEM in UTF-8")
	}
	return text, nil
}

// refuseBlock names the blocks that hold certificates in another form, which must not be passed over.
func refuseBlock(b block) error {
	switch {
	// Windows labels PKCS #7 as CERTIFICATE.
	case strings.HasPrefix(b.label, "PKCS") || b.label == "CMS" || strings.Contains(string(b.der[:min(len(b.der), 16)]), signedData):
		return foreign(lineError(b.line, "this is PKCS #7 or PKCS #12; convert this block with openssl pkcs7 -print_certs, or openssl pkcs12"))
	case b.label == "TRUSTED CERTIFICATE":
		return foreign(lineError(b.line, "the certificate has OpenSSL trust settings, which can also forbid a CA; "+
			"to trust every certificate in the file, convert it with: openssl storeutl -certs -out certs.pem FILE"))
	case strings.HasSuffix(b.label, "CERTIFICATE") && !b.isCertificate():
		return lineError(b.line, "the certificate has an unknown label; it should be BEGIN CERTIFICATE")
	}
	return nil
}
