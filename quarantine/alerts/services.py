"""One Apprise service: its size limits, and sending to it. Imported only to send an alert."""

import logging
import smtplib
import ssl
import sys
from typing import Any

import apprise
from apprise.conversion import convert_between
from apprise.plugins.email.base import NotifyEmail
from apprise.plugins.email.common import AppriseEmailException, SecureMailMode

from nightgate.quarantine.alerts.composition import SizeLimit, count_bytes
from nightgate.quarantine.alerts.messages import AlertLevel

# Room for the markup that Apprise adds when it merges the title into the body.
TITLE_MARKUP_SIZE = 16


class DeliveryError(Exception):
    """A route did not take a message. The text follows "Alert route N", and has no secret."""


class AlertService:
    def __init__(self, url: str) -> None:
        # Apprise's log lines can contain the URL, and so the secret.
        logging.getLogger("apprise").disabled = True
        self._client = apprise.Apprise()
        if not self._client.add(url):
            raise DeliveryError("is not a URL that Apprise knows")
        self._plugin: Any = self._client[0]

    def truncate_title(self, title: str) -> str:
        """Return `title` within the service's limit."""
        if self._plugin.title_maxlen <= 0:
            # Apprise prepends the title to the body, which already starts with the headline.
            return "Nightgate"
        max_size = self._plugin.title_maxlen
        if self._plugin.overflow_amalgamate_title:
            max_size = min(max_size, self._plugin.body_maxlen // 4)
        return SizeLimit(max_size).truncate(title)

    def get_body_limit(self, title: str) -> SizeLimit:
        """Return the limit for a body sent with `title`, in bytes after conversion."""
        if self._plugin.overflow_mode == apprise.OverflowMode.SPLIT:
            return SizeLimit(sys.maxsize)
        max_size = self._plugin.body_maxlen
        if self._plugin.title_maxlen <= 0 or self._plugin.overflow_amalgamate_title:
            max_size -= count_bytes(title) + TITLE_MARKUP_SIZE
        return SizeLimit(max_size, lambda text: count_bytes(self._convert_text(text)))

    def send_message(self, title: str, body: str, level: AlertLevel) -> None:
        """Send one message, or raise `DeliveryError`."""
        if isinstance(self._plugin, NotifyEmail):
            is_sent = _send_email(self._plugin, title, self._convert_text(body))
        else:
            notify_type = getattr(apprise.NotifyType, level.upper())
            body_format = apprise.NotifyFormat.TEXT
            is_sent = self._client.notify(body, title, notify_type, body_format=body_format)
        if not is_sent:
            name = self._plugin.service_name
            raise DeliveryError(f"({name}) could not be reached, or refused the message")

    def _convert_text(self, text: str) -> str:
        formats = apprise.NotifyFormat.TEXT, self._plugin.notify_format
        return str(convert_between(*formats, text))  # type: ignore[no-untyped-call]


def _send_email(plugin: Any, subject: str, body: str) -> bool:
    """Replace `NotifyEmail.send`, which accepts any certificate in Apprise 1.9.3."""
    context = ssl.create_default_context()
    if not plugin.verify_certificate:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    address, timeout = (plugin.smtp_host, plugin.port), plugin.socket_connect_timeout
    messages = plugin.prepare_emails(
        subject=subject,
        body=body,
        notify_format=plugin.notify_format,
        from_addr=plugin.from_addr,
        to=plugin.targets,
        cc=plugin.cc,
        bcc=plugin.bcc,
        reply_to=plugin.reply_to,
        smtp_host=plugin.smtp_host,
        headers={"X-Application": plugin.app_id, **plugin.headers},
        names=plugin.names,
        pgp=plugin.pgp if plugin.use_pgp else None,
    )
    is_sent = bool(plugin.targets)
    try:
        with (
            smtplib.SMTP_SSL(*address, timeout=timeout, context=context)
            if plugin.secure_mode == SecureMailMode.SSL
            else smtplib.SMTP(*address, timeout=timeout)
        ) as connection:
            if plugin.secure_mode == SecureMailMode.STARTTLS:
                connection.starttls(context=context)
            if plugin.user and plugin.password:
                connection.login(plugin.user, plugin.password)
            for message in messages:
                try:
                    connection.sendmail(plugin.from_addr[1], message.to_addrs, message.body)
                except smtplib.SMTPRecipientsRefused:
                    # The other recipients must still get their copies.
                    is_sent = False
    except ssl.SSLCertVerificationError as error:
        raise DeliveryError(
            f"(E-Mail) has a certificate that failed verification ({error.verify_message}). "
            "For a private certificate authority, set SSL_CERT_FILE"
        ) from None
    except (OSError, UnicodeError, AppriseEmailException):
        return False
    return is_sent
