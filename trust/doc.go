// Package trust carries a CA bundle from sources, such as a ConfigMap, to
// targets, such as a file on a node or a webhook's caBundle.
//
// A [Syncer] merges its sources and keeps each target right. A source that is
// empty, damaged or missing keeps its last good content, and only certificates
// ever reach a target. A [Webhook] serves a mounted Secret, and changes the
// caBundle and the certificate in the order that fails no request.
package trust
