package csrobject

// RawName starts an entry in a template's names that stands for a raw subject or
// an extra extension. It tells one template from another, and is in no certificate.
const RawName = "DER:"
